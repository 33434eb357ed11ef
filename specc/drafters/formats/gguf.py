"""Drafters as llama.cpp converts them. Each becomes the config and tensors of a published format."""

import torch
from torch import Tensor

from specc.drafters.assistant import Assistant
from specc.drafters.formats import checkpoint, deepspec, flat, zlab
from specc.drafters.formats.config import FULL, SLIDING, Config
from specc.drafters.formats.recognise import Reader
from specc.drafters.protocol import Drafter
from specc.frontend.sources.gguf import configs, restoring
from specc.frontend.sources.gguf.configs import Settings
from specc.frontend.sources.gguf.container import Container
from specc.frontend.sources.gguf.families import ASSISTANT, DFLASH, DRAFTERS
from specc.frontend.sources.gguf.keys import Keys, understanding
from specc.frontend.sources.gguf.model import load_assistant
from specc.frontend.sources.gguf.names import block_and_role
from specc.frontend.sources.messages import quiet_libraries

_MODULES = {
    **{"token_embd": "embed_tokens", "output": "lm_head", "output_norm": "norm"},
    **{"attn_norm": "input_layernorm", "attn_norm_2": "hidden_norm", "attn_output": "self_attn.o_proj"},
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
    **{"ffn_norm": "post_attention_layernorm", "conf_proj": "confidence_head.proj"},
    **{each: f"markov_head.{each}" for each in ("markov_w1", "markov_w2", "joint_proj")},
    **{"attn_conv_base": "attention_conv.base_kernel", "attn_conv_proj": "attention_conv.kernel_projection"},
    **{"ffn_conv_base": "mlp_conv.base_kernel", "ffn_conv_proj": "mlp_conv.kernel_projection"},
    **{"selector_hidden": "candidate_selector.hidden_projection"},
    **{f"selector_{x}.weight": f"candidate_selector.{x}_codebook" for x in ("predecessor", "successor")},
}
_GEMMA_MODULES = {
    **{"post_attention_norm": "post_attention_layernorm", "ffn_norm": "pre_feedforward_layernorm"},
    **{"post_ffw_norm": "post_feedforward_layernorm", "layer_output_scale.weight": "layer_scalar"},
}
# All that Llama 3 models have in common, of which the file keeps only the outcome.
_LLAMA3_ROPE = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3_ROPE |= {"original_max_position_embeddings": 8192}


def read_gguf_drafter(file: Container, name: str) -> Drafter | None:
    """None for an ordinary model, and for an MTP block."""
    keys = Keys(file, name)
    if keys.architecture not in DRAFTERS:
        return None
    with understanding(name), quiet_libraries():
        if keys.architecture == ASSISTANT:
            return Assistant(load_assistant(file, name), name)
        settings = configs.dense(keys) | _vocabularies(keys)
        if "rope_freqs.weight" in file.tensors:
            settings["rope_parameters"] = _scaled_rope(keys, settings)
        reader, modules = (_dflash if keys.architecture == DFLASH else _eagle3)(keys, settings)
        keys.refuse_unread()
        restore = restoring.unchanged if keys.architecture == DFLASH else restoring.paired_rope
        tensors = {
            _own_name(key, _MODULES | modules): restore(block_and_role(key)[1], each, settings)
            for key, each in file.tensors.items()
        }
        if "d2t" in tensors:  # the file has the ids themselves
            tensors["d2t"] = tensors["d2t"] - torch.arange(len(tensors["d2t"]))
        if "confidence_head.proj.weight" in tensors:
            tensors["confidence_head.proj.weight"] = tensors["confidence_head.proj.weight"].view(1, -1)
        return checkpoint.filled(reader, Config(name, settings), tensors)


def _vocabularies(keys: Keys) -> Settings:
    """Its tokens are its target's."""
    tensors = keys.file.tensors
    tables = [tensors[name] for name in ("token_embd.weight", "markov_w1.weight") if name in tensors]
    size = len(tables[0]) if tables else keys("vocab_size", 0) or len(keys["tokenizer.ggml.tokens"])
    return {"vocab_size": size, "draft_vocab_size": len(tensors["d2t"]) if "d2t" in tensors else size}


def _scaled_rope(keys: Keys, settings: Settings) -> Settings:
    """The settings that divide the frequencies as `rope_freqs` does."""
    divisors, rope = keys.file.tensors.pop("rope_freqs.weight"), settings["rope_parameters"]
    if divisors.max() > configs.SWITCHES_OFF:
        return dict(rope | configs.proportional_rope(divisors))
    scaled: Settings = rope | _LLAMA3_ROPE | {"factor": divisors.max().item()}
    config = Config(keys.name, settings)
    before, after = (config.changed({"rope_parameters": x}).sizes(False).frequencies for x in (rope, scaled))
    if not torch.allclose(before / after, divisors, rtol=1e-4):
        raise config.unsupported("a rope_freqs other than Llama 3's")
    return scaled


def _dflash(keys: Keys, settings: Settings) -> tuple[Reader, dict[str, str]]:
    """DFlash2 and DSpark too. Adds to `settings`."""
    tensors, hidden = keys.file.tensors, settings["hidden_size"]
    keys.ignore("has_confidence_head")  # the tensors say it
    rank = tensors["markov_w1.weight"].shape[-1] if "markov_w1.weight" in tensors else 0
    confidence: Tensor | None = tensors.get("conf_proj.weight")
    settings |= _windows(keys) | {
        "block_size": keys("block_size", 16),
        "mask_token_id": keys["tokenizer.ggml.mask_token_id"],
        "target_layer_ids": [tap - 1 for tap in keys("target_layers")],
        "markov_rank": rank,
        "markov_head_type": "rnn" if "joint_proj.weight" in tensors else "vanilla",
        "enable_confidence_head": confidence is not None,
        "confidence_head_with_markov": confidence is not None and confidence.numel() > hidden,
        **keys.given(is_causal="attention.causal", final_logit_softcapping="final_logit_softcapping"),
        **keys.given(sample_from_anchor="sample_from_anchor", attention_value_scale="attention.value_scale"),
    }
    modules = {"enc.output_norm": "hidden_norm"}
    if keys.has_tensor("post_ffw_norm.weight"):
        keys.expect("attention.scale", 1)
        keys.ignore("embedding_scale")  # the root of the width, which the reader knows
        settings |= {
            "architectures": ["Gemma4DSparkModel"],
            "hidden_activation": keys("hidden_activation"),
            "attention_k_eq_v": not keys.has_tensor("attn_v.weight"),
            "global_head_dim": settings["head_dim"],
            "num_global_key_value_heads": settings["num_key_value_heads"],
        }
        return deepspec.read, modules | _GEMMA_MODULES
    kind = "DSpark" if rank or confidence is not None else "DFlash"
    if "selector_hidden.weight" in tensors:
        kind, names = "DFlash2", ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
        settings |= {name: keys(name) for name in names}
    settings |= {"architectures": [f"{kind}DraftModel"], "dflash_config": {}}
    settings |= keys.given(input_embedding_scale="embedding_scale", output_multiplier="logit_scale")
    return zlab.read, modules


def _windows(keys: Keys) -> Settings:
    if not (window := keys("attention.sliding_window", 0)):
        return {}
    slides = keys.per_block("attention.sliding_window_pattern")
    if all(slides):
        return {"sliding_window": window, "use_swa": True}
    return {"sliding_window": window, "layer_types": [SLIDING if each else FULL for each in slides]}


def _eagle3(keys: Keys, settings: Settings) -> tuple[Reader, dict[str, str]]:
    """Adds to `settings`."""
    names = ("target_hidden_size", "norm_before_residual", "norm_before_fc")
    settings |= keys.given(**{name: name for name in names})
    settings["eagle_aux_hidden_state_layer_ids"] = keys("target_layers")
    return flat.read, {"enc.output_norm": "input_norm"}


def _own_name(stored: str, modules: dict[str, str]) -> str:
    block, role = block_and_role(stored)
    module, dot, parameter = role.rpartition(".")
    name = modules.get(role) or modules.get(module, module) + dot + parameter
    return block.replace("blk.", "layers.") + name
