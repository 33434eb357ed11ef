"""Settings that make a config tiny and keep its features. Each applies to the configs that have it."""

from kit import VOCABULARY

POSITIONS = 160


def _all(value, names):
    return dict.fromkeys(names.split(), value)


SMALL = (
    _all(VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size")
    | _all(POSITIONS, "max_position_embeddings max_seq_len n_ctx n_positions context_length")
    | _all(64, "hidden_size d_model n_embd embedding_dim word_embed_proj_dim lru_width ple_embed_dim")
    | _all(72, "intermediate_size ffn_dim ffn_hidden_size dff dim_ff d_inner decoder_ffn_dim")
    | _all(72, "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size")
    | _all(72, "mlp_only_intermediate_size")
    # Attention
    | _all(4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads")
    | _all(4, "swa_num_attention_heads")
    | _all(2, "num_key_value_heads swa_num_key_value_heads")
    | _all(16, "head_dim swa_head_dim dim_head d_head kv_channels query_pre_attn_scalar qk_nope_head_dim")
    | {"qk_rope_head_dim": 8, "rotary_dim": 8, "v_head_dim": 12, "kv_lora_rank": 24, "q_lora_rank": 20}
    | _all(22, "sliding_window sliding_window_size window_size attention_window_size local_attention")
    | {"attention_chunk_size": 40, "floor_scale": 30, "log_scaling_n_floor": 30, "rel_extent": 30}
    # An indexer keeps its budget, which is longer than the context.
    | _all(16, "index_head_dim indexer_head_dim")
    | _all(2, "index_n_heads indexer_n_heads index_num_heads")
    # Experts
    | _all(8, "num_experts n_routed_experts num_local_experts moe_num_experts")
    | _all(3, "num_experts_per_tok moe_k moe_topk top_k_experts")
    | {"n_group": 2, "topk_group": 1, "zero_expert_num": 2, "router_hidden_size": 16}
    | _all(20, "moe_intermediate_size expert_ffn_hidden_size")
    | _all(24, "shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size")
    | _all(24, "moe_shared_expert_intermediate_size")
    # Recurrent layers
    | _all(16, "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim")
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_num_heads": 4}
    | _all(8, "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size")
    | _all(2, "n_groups mamba_n_groups")
    | _all(4, "mamba_dt_rank time_step_rank")
    | _all(32, "chunk_size mamba_chunk_size")
    | {"mamba_d_ssm": 128, "block_multiple_of": 8}
    | _all(64, "out_hidden_size projector_hidden_size")
    # Patterns that give two layers different kinds
    | _all(1, "first_k_dense_replace num_dense_layers attn_layer_offset max_window_layers")
    | _all(2, "no_rope_layer_interval attn_layer_period global_attention_every_n_layers")
    | _all(
        8, "hidden_size_per_layer_input laurel_rank hc_lowrank gated_norm_rank adapter_rank loop_gate_rank"
    )
    | {"ngram_vocab_size_base": 200, "split_ngram_parts": 2, "num_kv_shared_layers": 0}
)
LAYER_COUNTS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "num_blocks",
    "depth",
)
# Set even where the default is None. Elsewhere None turns a feature off.
NEEDED = {
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_group",
    "topk_group",
}

_WINDOWS, _HYBRID = ["sliding_attention", "full_attention"], ["linear_attention", "full_attention"]
_SHARED_CACHES = {"num_hidden_layers": 4, "layer_types": _WINDOWS * 2, "num_kv_shared_layers": 2}
_GEMMA4 = _SHARED_CACHES | {"global_head_dim": 32, "final_logit_softcapping": 3.0}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_BLT = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_QWEN4 = {"ple_layer_ids": [1], "eos_token_id": 0}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}

# What a type needs beyond those: sizes that must agree, and features that its defaults leave out.
OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "bert-generation": {"is_decoder": True},
    "blt": {"encoder_hash_byte_group_vocab": 50}
    | _all(_BLT | {"hidden_size_global": 32}, "patcher_config encoder_config decoder_config global_config"),
    "cohere_compass_text": {
        "layer_types": _WINDOWS,
        "rope_parameters": {
            "sliding_attention": _ROPE | {"mrope_section": [4, 2, 2]},
            "full_attention": None,
        },
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 20, "moe_top_k": 2},
    },
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "deepseek_v4": {"o_groups": 2, "o_lora_rank": 16},
    "dory": {"num_hidden_layers": 3, "layer_types": None, "n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": _SHARED_CACHES | {"activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]},
    "gemma4_text": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 20},
    "gemma4_unified_text": _GEMMA4,
    "git": {"vision_config": _TOWER | {"num_hidden_layers": 1}},
    "glm5_next_text": {"qk_rope_head_dim": 0, "index_kpool": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hrm_text": {"num_hidden_layers": 1, "L_cycles": 1},
    "inkling2_loop_text": {
        "num_hidden_layers": 3,
        "layer_types": ["hybrid", "hybrid_sliding", "hybrid"],
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "loop_num_passes": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "minimax": {"block_size": 32},
    "mllama": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "phi4_multimodal": {
        "vision_config": _TOWER | {"num_hidden_layers": 1},
        "audio_config": _TOWER
        | {"num_blocks": 1, "ext_pw_out_channel": 16, "depthwise_separable_out_channel": 16}
        | {"nemo_conv_channels": 16},
    },
    "qwen2_5_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [4, 2, 2]}},
    "qwen4_exp_text": _QWEN4 | _INDEXER,
    "qwen4_moe_text": _QWEN4,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}
