"""The transformers config of each architecture.

The keys' meanings, and what holds where one is absent, are llama.cpp's (`conversion/` and `src/models/`).
"""

from typing import Any

import torch
from torch import Tensor

from specc.frontend.sources.gguf.keys import Keys

Settings = dict[str, Any]
SWITCHES_OFF = 1e29  # a divisor of a frequency that is above this
_EXPERTS = {"num_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
_SIGMOID = 2  # of `expert_gating_func`


def decoder(keys: Keys) -> Settings:
    """What they all have."""
    heads, width = keys("attention.head_count"), keys("embedding_length")
    head_dim = keys("attention.key_length", width // heads)
    keys.expect("attention.value_length", head_dim)
    keys.ignore("vocab_size")  # the embedding's rows say it
    keys.ignore("rope.dimension_sections", "n_deepstack_layers")  # they matter only to images
    return {
        "num_hidden_layers": keys.blocks,
        "max_position_embeddings": keys("context_length"),
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": keys("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys),
        "attention_bias": keys.has_tensor("attn_output.bias"),
        **keys.given(intermediate_size="feed_forward_length"),
    }


def _rope(keys: Keys) -> Settings:
    keys.expect("rope.scaling.type", "none", "linear", "yarn", "longrope")
    keys.ignore("rope.scaling.finetuned", "rope.scaling.original_context_length")
    kind, rope = keys("rope.scaling.type", "linear"), {"rope_theta": keys("rope.freq_base", 10_000.0)}
    factor = keys("rope.scaling.factor", None) or keys("rope.scale_linear", None)
    original = keys("rope.scaling.original_context_length", keys("context_length"))
    if keys.has_tensor("rope_factors_long.weight"):
        for each in ("long", "short"):
            rope[f"{each}_factor"] = keys.file.tensors.pop(f"rope_factors_{each}.weight").tolist()
        scaled = {"rope_type": "longrope", "attention_factor": keys("rope.scaling.attn_factor", 1.0)}
        return rope | scaled | {"original_max_position_embeddings": original}
    keys.expect("rope.scaling.type", "none", "linear", "yarn")
    keys.expect("rope.scaling.attn_factor", 1)
    if kind == "yarn":
        keys.expect("rope.scaling.yarn_ext_factor", 1)
        rope |= {"original_max_position_embeddings": original} | keys.given(
            attention_factor="rope.scaling.yarn_attn_factor",
            **{each: f"rope.scaling.yarn_{each}" for each in ("beta_fast", "beta_slow", "truncate")},
        )
    return rope | (
        {"rope_type": kind, "factor": factor} if factor and kind != "none" else {"rope_type": "default"}
    )


def dense(keys: Keys) -> Settings:
    """With RoPE on the whole of each head."""
    config = decoder(keys)
    keys.expect("rope.dimension_count", config["head_dim"])
    for name in ("expert_count", "expert_used_count") * (not keys.has_tensor("ffn_gate_inp.weight")):
        keys.expect(name, 0)
    return config


def partly_rotated(keys: Keys) -> Settings:
    config = decoder(keys)
    share = {"partial_rotary_factor": keys("rope.dimension_count", config["head_dim"]) / config["head_dim"]}
    return config | share | {"rope_parameters": config["rope_parameters"] | share}


def sliding_layers(keys: Keys, period: int) -> Settings:
    """Unless the file lists them, the last layer of each period sees everything."""
    pattern = keys("attention.sliding_window_pattern", period)
    slides = keys.per_block("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        slides = [not pattern or (layer + 1) % pattern for layer in range(keys.blocks)]
    window = keys("attention.sliding_window", 0)
    kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def _experts(keys: Keys) -> Settings:
    """Early files give their widths only as shapes."""
    config = {ours: keys(name) for ours, name in _EXPERTS.items()}
    keys.ignore("expert_feed_forward_length", "expert_shared_feed_forward_length")
    for name, tensor in keys.file.tensors.items():
        if name.endswith(".ffn_down_exps.weight"):
            config["moe_intermediate_size"] = tensor.shape[-1]
        elif name.endswith(".ffn_down_shexp.weight"):
            config["shared_expert_intermediate_size"] = tensor.shape[-1]
    return config


def _layers_before_mtp(keys: Keys) -> int:
    keys.expect("nextn_predict_layers", *range(keys.blocks))
    return int(keys.blocks - keys("nextn_predict_layers", 0))


def llama(keys: Keys) -> Settings:
    """Mistral and Mixtral too."""
    if not keys("expert_count", 0):
        return dense(keys) | {"mlp_bias": keys.has_tensor("ffn_down.bias")}
    return dense(keys) | _experts(keys) | {"model_type": "mixtral", "num_local_experts": keys("expert_count")}


def smollm3(keys: Keys) -> Settings:
    rotates = keys("attention.rope_pattern", [(layer + 1) % 4 > 0 for layer in range(keys.blocks)])
    return dense(keys) | {"no_rope_layers": list(map(int, rotates))}


def granite(keys: Keys) -> Settings:
    keys.expect("rope.scaling.finetuned", True)  # here it says whether there is RoPE at all
    config = dense(keys) | {"mlp_bias": keys.has_tensor("ffn_down.bias")}
    return config | {
        "logits_scaling": keys("logit_scale"),
        "attention_multiplier": keys("attention.scale", 0) or config["head_dim"] ** -0.5,
        **keys.given(embedding_multiplier="embedding_scale", residual_multiplier="residual_scale"),
    }


def ministral3(keys: Keys) -> Settings:
    config = dense(keys)
    rope = config["rope_parameters"]
    rope["llama_4_scaling_beta"] = keys("attention.temperature_scale", 0.0)
    rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    if exponent := keys("rope.scaling.yarn_log_multiplier", 0):
        rope |= {"mscale": 1.0, "mscale_all_dim": exponent}
    return config


def phi3(keys: Keys) -> Settings:
    config = partly_rotated(keys) | {"sliding_window": keys("attention.sliding_window", 0) or None}
    original = keys("rope.scaling.original_context_length", config["max_position_embeddings"])
    return config | {"original_max_position_embeddings": original}


def unnormalized_experts(keys: Keys) -> Settings:
    return dense(keys) | _experts(keys) | {"norm_topk_prob": False}


def qwen3_moe(keys: Keys) -> Settings:
    return dense(keys) | _experts(keys) | {"norm_topk_prob": True}


def glm4_moe(keys: Keys) -> Settings:
    keys.expect("expert_gating_func", _SIGMOID)
    config = partly_rotated(keys) | _experts(keys)
    return config | {
        "num_hidden_layers": _layers_before_mtp(keys),
        "attention_bias": keys.has_tensor("attn_q.bias") or keys.has_tensor("attn_qkv.bias"),
        "use_qk_norm": keys.has_tensor("attn_q_norm.weight"),
        "n_routed_experts": config["num_experts"],
        "n_shared_experts": keys("expert_shared_count"),
        "first_k_dense_replace": keys("leading_dense_block_count", 0),
        "routed_scaling_factor": keys("expert_weights_scale", 1.0),
        "norm_topk_prob": keys("expert_weights_norm", False),
        "n_group": keys("expert_group_count", 1),
        "topk_group": keys("expert_group_used_count", 1),
    }


def qwen_hybrid(keys: Keys) -> Settings:
    """Qwen3-Next, and Qwen3.5 and later."""
    layers, period = _layers_before_mtp(keys), keys("full_attention_interval", 4)
    recurs = keys.per_block("attention.recurrent_layers", [(x + 1) % period for x in range(keys.blocks)])
    return partly_rotated(keys) | {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurs[:layers]],
        "linear_conv_kernel_dim": keys("ssm.conv_kernel"),
        "linear_num_key_heads": keys("ssm.group_count"),
        "linear_key_head_dim": keys("ssm.state_size"),
        "linear_num_value_heads": keys("ssm.time_step_rank"),
        "linear_value_head_dim": keys("ssm.inner_size") // keys("ssm.time_step_rank"),
        **(_experts(keys) if keys("expert_count", 0) else {}),
    }


def qwen4(keys: Keys) -> Settings:
    ratios = set(keys.per_block("attention.compress_ratios")) - {0}
    if len(ratios) != 1:
        raise keys.unsupported(f"{keys.architecture}.attention.compress_ratios")
    return qwen_hybrid(keys) | {
        "output_gate_type": "sigmoid",
        "hc_count": keys("hyper_connection.count"),
        "hc_lowrank": keys("hyper_connection.low_rank"),
        "indexer_n_heads": keys("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": keys("attention.indexer.key_length"),
        "indexer_budget": keys("attention.indexer.top_k"),
        "indexer_compress_ratio": ratios.pop(),
        **(_hashed_ngrams(keys) if keys("ple.layers", None) else {}),
    }


def _hashed_ngrams(keys: Keys) -> Settings:
    """The hash's constants are keys here, and tensors in transformers."""
    (layer,), tensors = keys("ple.layers"), keys.file.tensors
    rows, width = tensors["per_layer_token_embd.weight"].shape
    keys.ignore("ple.image_token_id", "embedding_length_per_layer_input")
    # transformers looks for a prime for each head.
    keys.expect("ple.ngram_size", *range(2, 9))
    keys.expect("ple.heads_per_ngram", *range(1, 33))
    if sum(sizes := keys("ple.head_vocab_sizes")) > rows:
        raise keys.unsupported(f"{keys.architecture}.ple.head_vocab_sizes")
    for name in ("ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes"):
        tensors[f"blk.{layer}.{name}"] = torch.tensor(keys(name))
    return {
        "ple_layer_ids": [layer + 1],
        "ple_embed_dim": width * len(sizes),
        "ple_conv_kernel_size": keys("ple.conv_kernel"),
        "ngram_size": keys("ple.ngram_size"),
        "heads_per_ngram": keys("ple.heads_per_ngram"),
        "ngram_vocab_size_base": sizes[0],
        "make_ngram_vocab_size_divisible_by": rows,
        "eos_token_id": keys("ple.eos_token_id"),
    }


def _gemma(keys: Keys, period: int, layers_of_27b: int) -> Settings:
    """No key holds the scale of attention, which differs in the largest model."""
    config = dense(keys) | sliding_layers(keys, period)
    by_width = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": by_width if keys.blocks == layers_of_27b else config["head_dim"]
    }


def _rope_by_layer(keys: Keys, full: Settings) -> Settings:
    sliding = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", 10_000.0)}
    return {
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
        "final_logit_softcapping": keys("final_logit_softcapping", 0) or None,
    }


def gemma2(keys: Keys) -> Settings:
    keys("attention.sliding_window")
    caps = {name: keys(name) for name in ("attn_logit_softcapping", "final_logit_softcapping")}
    return _gemma(keys, 2, 46) | caps


def gemma3(keys: Keys) -> Settings:
    config = _gemma(keys, 6, 62)
    return config | _rope_by_layer(keys, config["rope_parameters"])


def proportional_rope(divisors: Tensor) -> Settings:
    rotated = int((divisors == 1).sum())
    if not (divisors[rotated:] > SWITCHES_OFF).all():
        raise ValueError("rope_freqs does more than switch the last frequencies off")
    return {"rope_type": "proportional", "partial_rotary_factor": rotated / len(divisors)}


def gemma4(keys: Keys) -> Settings:
    config = dense(keys) | sliding_layers(keys, 6)
    head_dim, widths = keys("attention.key_length_swa"), keys.per_block("feed_forward_length")
    keys.expect("attention.value_length_swa", head_dim)
    keys.expect("rope.dimension_count_swa", head_dim)
    keys.expect("rope.scaling.type", "none")
    kv_heads = dict(zip(config["layer_types"], keys.per_block("attention.head_count_kv"), strict=True))
    first_full = f"blk.{config['layer_types'].index('full_attention')}"
    rope = proportional_rope(keys.file.tensors.pop("rope_freqs.weight"))
    config |= _rope_by_layer(keys, config["rope_parameters"] | rope) | {
        "head_dim": head_dim,
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv_heads["sliding_attention"],
        "num_global_key_value_heads": kv_heads["full_attention"],
        "attention_k_eq_v": not any(keys.has_tensor(f"{first_full}.attn_{x}.weight") for x in ("v", "qkv")),
        "num_kv_shared_layers": keys("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys("embedding_length_per_layer_input", 0),
    }
    if (table := keys.file.tensors.get("per_layer_token_embd.weight")) is not None:
        config["vocab_size_per_layer_input"] = len(table)
    if keys("expert_count", 0):
        config |= _experts(keys) | {"enable_moe_block": True, "top_k_experts": keys("expert_used_count")}
        for block in (f"blk.{layer}." for layer in range(keys.blocks)):  # NVFP4 experts have absorbed theirs
            ones = torch.ones(len(keys.file.tensors[f"{block}ffn_gate_inp.weight"]))
            keys.file.tensors.setdefault(f"{block}ffn_down_exps.scale", ones)
    return config


def gemma4_assistant(keys: Keys) -> Settings:
    """It scores every token, as in llama.cpp, and so needs no clusters of them."""
    keys.expect("nextn_predict_layers", keys.blocks)
    for name in ("masked_embd_centroids.weight", "masked_embd_ordering"):
        keys.file.tensors.pop(name, None)
    sizes = {"vocab_size": len(keys.file.tensors["token_embd.weight"]), "vocab_size_per_layer_input": 0}
    text = gemma4(keys) | sizes | {"model_type": "gemma4_text", "num_kv_shared_layers": keys.blocks}
    return {"text_config": text, "backbone_hidden_size": keys("embedding_length_out")}


def gpt_oss(keys: Keys) -> Settings:
    config = dense(keys) | sliding_layers(keys, 2) | _experts(keys)
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)  # early files leave it out
    return config | {"num_local_experts": config.pop("num_experts")}


def lfm2(keys: Keys) -> Settings:
    kv_heads = keys.per_block("attention.head_count_kv")
    config = dense(keys) | {
        "layer_types": ["full_attention" if each else "conv" for each in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "norm_eps": keys("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": keys("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }
    if keys("expert_count", 0):
        keys.expect("expert_gating_func", _SIGMOID)
        config |= _experts(keys) | {"num_dense_layers": keys("leading_dense_block_count", 0)}
        config["use_expert_bias"] = keys.has_tensor("exp_probs_b.bias")
    return config
