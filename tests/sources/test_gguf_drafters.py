"""A drafter in GGUF is the drafter that it was converted from."""

import re
from dataclasses import asdict

import pytest
import torch
import transformers
from gguf_kit import KEYS, SIZES, converted, swapped, write

from specc import SpeccError
from specc.drafters.formats.config import Config
from specc.drafters.formats.recognise import reader_for, skeleton
from specc.drafters.reading import read_released

LAYERS = SIZES | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
LAYERS |= {"max_position_embeddings": 1 << 17, "rms_norm_eps": 1e-5}
BLOCK = {"block_size": 4, "mask_token_id": 9, "target_layer_ids": [0, 2]}
BLOCK_KEYS = {"block_size": 4, ".tokenizer.ggml.mask_token_id": 9, "target_layers": [1, 3]}
SELECTOR = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 6, "selector_top_k": 5}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# A published config, and the keys that the converter writes for it.
CASES = {
    "DFlashDraftModel": (
        {"dflash_config": BLOCK | {"input_embedding_scale": 2.0, "output_multiplier": 0.5}}
        | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8},
        BLOCK_KEYS
        | {"embedding_scale": 2.0, "logit_scale": 0.5}
        | {"attention.sliding_window": 8, "attention.sliding_window_pattern": [True, False]},
    ),
    "DFlash2DraftModel": (
        {"dflash_config": BLOCK | SELECTOR, "is_causal": True},
        BLOCK_KEYS | SELECTOR | {"attention.causal": True},
    ),
    "Qwen3DSparkModel": (
        BLOCK | {"markov_rank": 6, "enable_confidence_head": True, "draft_vocab_size": 40},
        BLOCK_KEYS | {"sample_from_anchor": True, "has_confidence_head": True},
    ),
    "Gemma4DSparkModel": (
        BLOCK
        | {"markov_rank": 6, "enable_confidence_head": True, "rope_parameters": PROPORTIONAL}
        | {"attention_k_eq_v": True, "global_head_dim": 16, "num_global_key_value_heads": 2}
        | {"hidden_activation": "gelu_pytorch_tanh"},
        BLOCK_KEYS
        | {"embedding_scale": 8.0, "attention.scale": 1.0, "hidden_activation": "gelu_pytorch_tanh"},
    ),
    "Eagle3LlamaForCausalLM": (
        {"num_hidden_layers": 1, "draft_vocab_size": 40, "eagle_aux_hidden_state_layer_ids": [1, 2, 4]}
        | {"norm_before_fc": True, "norm_before_residual": True}
        | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192}},
        {"target_layers": [1, 2, 4], "norm_before_fc": True, "norm_before_residual": True},
    ),
}
RENAMED = [
    *[(r"^(hidden|input)_norm", "enc.output_norm"), (r"^norm", "output_norm"), ("lm_head", "output")],
    *[("^layers", "blk"), ("input_layernorm", "attn_norm"), ("hidden_norm", "attn_norm_2")],
    *[
        ("self_attn.o_proj", "attn_output"),
        (r"self_attn.(\w)(_proj)?", r"attn_\1"),
        (r"mlp\.(\w+)_proj", r"ffn_\1"),
    ],
    *[("pre_feedforward_layernorm", "ffn_norm"), ("post_feedforward_layernorm", "post_ffw_norm")],
    *[("layer_scalar", "layer_output_scale.weight"), ("markov_head.", ""), ("confidence_head.", "conf_")],
    *[("attention_conv", "attn_conv"), ("mlp_conv", "ffn_conv"), (".base_kernel", "_base")],
    *[(".kernel_projection", "_proj"), ("candidate_selector.", "selector_"), ("_projection", "")],
    ("_codebook", ".weight"),
]


def stored_tensors(drafter, kind):
    last = "post_attention_layernorm", "post_attention_norm" if "Gemma" in kind else "ffn_norm"
    stored = {}
    for name, tensor in drafter.state_dict().items():
        for pattern, replacement in [*RENAMED, last]:
            name = re.sub(pattern, replacement, name)
        is_paired = "Eagle" in kind and re.search(r"attn_[qk]\.", name)
        stored[name] = (
            swapped(tensor, -1, 2, 8, 1) if is_paired else tensor.squeeze(0 if "conf" in name else ())
        )
    if drafter.d2t is not None:
        stored["d2t"] = drafter.token_ids()
    if "conf_proj.bias" in stored:
        stored["conf_proj.bias"] = stored["conf_proj.bias"].view(1)
    if "Eagle" in kind or "Gemma" in kind:
        stored["rope_freqs.weight"] = (1e4 ** -(torch.arange(8) / 8) / drafter.sizes.frequencies).clamp(
            max=1e30
        )
    return stored


def described(drafter):
    parts = ("sizes", "tables", "block", "heads", "extras", "options")
    found = {part: asdict(getattr(drafter, part)) for part in parts if hasattr(drafter, part)}
    found["sizes"] |= {"rope_settings": None, "frequencies": [f"{x:.4g}" for x in drafter.sizes.frequencies]}
    return type(drafter), found


@pytest.mark.parametrize("kind", CASES)
def test_a_released_drafter(tmp_path, kind):
    settings, keys = CASES[kind]
    config = Config("a", LAYERS | settings | {"architectures": [kind]})
    drafter = skeleton(reader_for(config), config, ()).to_empty(device="cpu")
    torch.manual_seed(0)
    for tensor in drafter.state_dict().values():
        tensor.copy_(torch.randn_like(tensor) if tensor.is_floating_point() else torch.arange(len(tensor)))
    keys = {key: config.values[name] for key, name in KEYS.items()} | keys
    architecture, tensors = "eagle3" if "Eagle" in kind else "dflash", stored_tensors(drafter, kind)
    found = read_released(write(tmp_path / "a.gguf", architecture, keys, tensors))
    assert described(found) == described(drafter)
    torch.testing.assert_close(found.state_dict(), drafter.state_dict(), atol=0, rtol=0)
    with pytest.raises(SpeccError, match=f"sets {architecture}.hyper_connection.count"):
        read_released(write(tmp_path / "b.gguf", architecture, keys | {"hyper_connection.count": 4}, tensors))


@pytest.mark.slow
def test_an_assistant(tmp_path):
    text = LAYERS | {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 32}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "model_type": "gemma4_text"}
    model = transformers.Gemma4AssistantForCausalLM(
        transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=48)
    )
    state = {re.sub(r"^(?=p\w+_projection)", "nextn.", name): x for name, x in model.state_dict().items()}
    keys, tensors = converted(model.model, "gemma4", state)
    keys |= {"attention.key_length": 32, "attention.key_length_swa": 16, "rope.freq_base": 1e6}
    keys |= {"attention.sliding_window": 512, "attention.sliding_window_pattern": [True, False]}
    keys |= {"embedding_length_out": 48, "nextn_predict_layers": 2}
    tensors["rope_freqs.weight"] = torch.tensor([1.0] * 4 + [1e30] * 12)
    found = read_released(write(tmp_path / "a.gguf", "gemma4-assistant", keys, tensors)).model
    torch.testing.assert_close(found.state_dict(), model.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(dict(found.named_buffers()), dict(model.named_buffers()))
