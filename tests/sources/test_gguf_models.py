"""A GGUF file gives the model that it was converted from."""

import gguf
import pytest
import torch
from drafter_kit import assert_speculation_changes_no_token
from gguf_kit import SIZES, converted, write, write_llama
from kit import generated, tiny, tokens
from tiers import beyond_ci, in_tiers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import specc
from specc.drafters.mtp import Mtp
from specc.drafters.ngram import Ngram
from specc.drafters.reading import read_pair
from specc.frontend.sources.gguf.families import DRAFTERS, FAMILIES
from specc.frontend.sources.load import load_source
from specc.ir.codes import stored_dtype
from specc.ir.lazy import sources

Q8_0 = gguf.GGMLQuantizationType.Q8_0
IDS = torch.tensor([tokens(24)])
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
EXPERT_KEYS = {"expert_count": 4, "expert_used_count": 2}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 96}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_value_head_dim": 16}
HYBRID_KEYS = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 6}
HYBRID_KEYS |= {"ssm.inner_size": 96, "full_attention_interval": 2, "rope.dimension_count": 4}
GEMMA, WINDOW = {"sliding_window": 5, "query_pre_attn_scalar": 16}, {"attention.sliding_window": 5}
GEMMA4 = {"sliding_window": 5, "global_head_dim": 32, "vocab_size_per_layer_input": SIZES["vocab_size"]}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4_KEYS = WINDOW | {"attention.key_length": 32, "attention.key_length_swa": 16, "rope.freq_base": 1e6}
GEMMA4_KEYS |= {"attention.sliding_window_pattern": [True, False] * 2}
LFM2 = {"layer_types": ["conv", "full_attention"]}
LFM2_KEYS = {
    "attention.head_count_kv": [0, 2],
    "shortconv.l_cache": 3,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16, "rope_theta": 5e4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}
YARN_KEYS = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 16,
}
LONG = {
    "rope_type": "longrope",
    "long_factor": [2.0] * 8,
    "short_factor": [1.5] * 8,
    "attention_factor": 1.25,
}

# The architecture and transformers' family, then the config's settings and the keys that say them.
CASES = {
    "llama Llama": ({"rope_parameters": LLAMA3, "attention_bias": True, "tie_word_embeddings": True}, {}),
    "llama Mixtral": ({"num_local_experts": 4}, EXPERT_KEYS),
    "qwen2 Qwen2": ({"rope_parameters": YARN}, YARN_KEYS),
    "qwen2moe Qwen2Moe": (SHARED, EXPERT_KEYS),
    "qwen3 Qwen3": ({}, {}),
    "qwen3moe Qwen3Moe": (EXPERTS | {"norm_topk_prob": True}, EXPERT_KEYS),
    "qwen3next Qwen3Next": (HYBRID | SHARED, HYBRID_KEYS | EXPERT_KEYS),
    "qwen35 Qwen3_5Text": (HYBRID, HYBRID_KEYS),
    "qwen35moe Qwen3_5MoeText": (HYBRID | SHARED, HYBRID_KEYS | EXPERT_KEYS),
    "qwen4exp Qwen4ExpText": (
        HYBRID
        | SHARED
        | {"hc_lowrank": 32, "output_gate_type": "sigmoid", "partial_rotary_factor": 0.25, "eos_token_id": 3}
        | {"ple_layer_ids": [1], "ple_embed_dim": 128, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
        | {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
        | {"indexer_budget": 8, "indexer_compress_ratio": 4},
        HYBRID_KEYS
        | EXPERT_KEYS
        | {"hyper_connection.count": 4, "hyper_connection.low_rank": 32, "ple.eos_token_id": 3}
        | {"ple.layers": [0], "ple.ngram_size": 3, "ple.heads_per_ngram": 2, "ple.conv_kernel": 4}
        | {"attention.indexer.head_count": 2, "attention.indexer.key_length": 16}
        | {"attention.indexer.top_k": 8, "attention.compress_ratios": [0, 4]},
    ),
    "qwen2vl Qwen2": ({}, {"rope.dimension_sections": [2, 3, 3, 0]}),
    "qwen3vl Qwen3": ({}, {"n_deepstack_layers": 3}),
    "qwen3vlmoe Qwen3Moe": (EXPERTS | {"norm_topk_prob": True}, EXPERT_KEYS),
    "glm4moe Glm4Moe": (
        {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        | {"routed_scaling_factor": 2.5, "attention_bias": True},
        EXPERT_KEYS
        | {"expert_weights_scale": 2.5, "expert_weights_norm": True, "expert_shared_count": 1}
        | {"leading_dense_block_count": 1, "rope.dimension_count": 8},
    ),
    "gemma Gemma": ({}, {}),
    "gemma2 Gemma2": (
        GEMMA | {"attn_logit_softcapping": 2.0},
        WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 30.0},
    ),
    "gemma3 Gemma3Text": (GEMMA | {"num_hidden_layers": 6}, WINDOW | {"rope.freq_base": 1e6}),
    "gemma4 Gemma4Text embeddings": (
        GEMMA4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        GEMMA4_KEYS
        | {"embedding_length_per_layer_input": 32, "attention.shared_kv_layers": 2}
        | {"feed_forward_length": [32, 32, 64, 64]},
    ),
    "gemma4 Gemma4Text experts": (
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | EXPERTS
        | {"enable_moe_block": True, "top_k_experts": 2},
        GEMMA4_KEYS | EXPERT_KEYS | {"attention.head_count_kv": [2, 1] * 2},
    ),
    "gpt-oss GptOss": (
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5}
        | {"rope_parameters": YARN | {"truncate": False}},
        EXPERT_KEYS | WINDOW | YARN_KEYS,
    ),
    "lfm2 Lfm2": (LFM2 | {"block_auto_adjust_ff_dim": False}, LFM2_KEYS),
    "lfm2moe Lfm2Moe": (
        LFM2 | EXPERTS | {"num_dense_layers": 1},
        LFM2_KEYS | EXPERT_KEYS | {"leading_dense_block_count": 1, "expert_gating_func": 2},
    ),
    "granite Granite": (
        {"logits_scaling": 2.0, "attention_multiplier": 0.1, "residual_multiplier": 0.3},
        {"logit_scale": 2.0, "attention.scale": 0.1, "residual_scale": 0.3},
    ),
    "mistral3 Ministral3": (
        {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}},
        YARN_KEYS | {"attention.temperature_scale": 0.1, "rope.scaling.yarn_log_multiplier": 1.0},
    ),
    "olmo2 Olmo2": ({}, {}),
    "olmoe Olmoe": (EXPERTS, EXPERT_KEYS),
    "phi3 Phi3": (
        {"rope_parameters": LONG, "original_max_position_embeddings": 16},
        {"rope.scaling.attn_factor": 1.25, "rope.scaling.original_context_length": 16},
    ),
    "smollm3 SmolLM3": ({"num_hidden_layers": 4}, {}),
}
QUICK = ["llama Llama", "qwen35 Qwen3_5Text"]
SLOW = [
    each for each in CASES if each.startswith(("gemma3", "gemma4", "gpt-oss", "lfm2 ", "qwen3n", "qwen4"))
]


def parts_of(case):
    """The model, and the arguments of `write` after the path."""
    (architecture, family, *_), (settings, keys) = case.split(), CASES[case]
    model = tiny(family, **SIZES | settings)
    usual, tensors = converted(model, architecture)
    if family == "Llama":
        plain = LlamaRotaryEmbedding.compute_default_rope_parameters(model.config)[0]
        tensors["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq
    elif family == "Gemma4Text":
        tensors["rope_freqs.weight"] = torch.tensor([1.0] * 4 + [1e30] * 12)
    elif family == "Qwen4ExpText":
        for name in [name for name in tensors if "ple_embedding" in name]:
            usual["ple." + name.rpartition(".")[2].replace("ngram_heads", "head")] = tensors.pop(name)
    elif family == "Phi3":
        tensors |= {f"rope_factors_{x}.weight": torch.tensor(LONG[f"{x}_factor"]) for x in ("long", "short")}
    return model, architecture, usual | keys, tensors


@torch.no_grad()
def assert_gives(path, model):
    torch.testing.assert_close(load_source(path).model(IDS), model(IDS).logits, atol=2e-4, rtol=0)


def test_every_architecture_has_a_case():
    assert {each.split()[0] for each in CASES} == FAMILIES.keys() - set(DRAFTERS)


@pytest.mark.parametrize("case", in_tiers(CASES, QUICK, SLOW))
def test_the_logits_are_the_originals_and_quantized_matrices_keep_their_codes(tmp_path, case):
    model, *parts = parts_of(case)
    assert_gives(write(tmp_path / "a.gguf", *parts), model)
    path = write(tmp_path / "b.gguf", *parts, Q8_0)
    parameters = dict(load_source(path).model.model.named_parameters())
    quantized = {name: each for name, each in parameters.items() if sources(each)}
    stored = sum(each.n_elements for each in gguf.GGUFReader(path).tensors if each.tensor_type == Q8_0)
    assert sum(each.numel() for each in quantized.values()) == stored
    for name, each in quantized.items():
        torch.testing.assert_close(each + 0, model.get_parameter(name), atol=0.01, rtol=0)
        rows = each.mT if case.startswith("gpt-oss") and each.ndim == 3 else each
        assert stored_dtype(rows.flatten(0, -2)).startswith("q8_"), name


@pytest.mark.parametrize(
    ("case", "fused"),
    [
        ("llama Llama", {"attn_qkv": "attn_q attn_k attn_v"}),
        (
            "qwen35 Qwen3_5Text",
            {"attn_qkv_gate": "attn_qkv attn_gate", "ssm_beta_alpha": "ssm_beta ssm_alpha"},
        ),
    ],
)
def test_projections_that_are_stored_as_one(tmp_path, case, fused):
    model, architecture, keys, tensors = parts_of(case)
    for whole, parts in fused.items():
        tensors[f"blk.0.{whole}.weight"] = torch.cat(
            [tensors.pop(f"blk.0.{x}.weight") for x in parts.split()]
        )
    assert_gives(write(tmp_path / "a.gguf", architecture, keys, tensors), model)


def test_a_few_quantized_matrices_among_16_bit_ones_are_not_rounded(tmp_path):
    model = tiny(**SIZES)
    halves = {name: each.half() for name, each in converted(model, "llama")[1].items() if each.ndim > 1}
    assert load_source(write_llama(tmp_path / "a.gguf", {}, halves, model)).model.model.dtype == torch.float16
    halves["blk.0.ffn_up.weight"] = gguf.quantize(halves["blk.0.ffn_up.weight"].numpy(), Q8_0), Q8_0
    mlp = load_source(write_llama(tmp_path / "b.gguf", {}, halves, model)).model.model.model.layers[0].mlp
    assert stored_dtype(mlp.up_proj.weight).startswith("q8_")
    assert stored_dtype(mlp.down_proj.weight) == "float16"


def with_mtp():
    """The MTP block is the last layer's twin."""
    model, architecture, keys, tensors = parts_of("qwen35 Qwen3_5Text")
    block = {name.replace("blk.1.", "blk.2."): each for name, each in tensors.items() if "blk.1." in name}
    norms = {"enorm": 1.25, "hnorm": 1.5, "shared_head_norm": 1.75}
    block |= {f"blk.2.nextn.{name}.weight": torch.full([64], value) for name, value in norms.items()}
    block["blk.2.nextn.eh_proj.weight"] = torch.randn(64, 128) * 0.1
    return model, (architecture, keys | {"block_count": 3, "nextn_predict_layers": 1}), tensors, block


def test_an_mtp_block_in_the_targets_file_or_in_its_own(tmp_path):
    model, header, tensors, block = with_mtp()
    both = write(tmp_path / "both.gguf", *header, tensors | block)
    target = write(tmp_path / "target.gguf", *parts_of("qwen35 Qwen3_5Text")[1:])
    alone = write(tmp_path / "mtp.gguf", *header, block | {"token_embd.weight": tensors["token_embd.weight"]})
    assert_gives(both, model)
    for pair in ((both, None), (target, alone)):
        drafter = read_pair(*pair, None, False)[1]
        assert isinstance(drafter, Mtp)
        found = drafter.state_dict()
        expected = model.model.layers[1].state_dict(prefix="decoder.layers.0.")
        expected["join.eh_proj.weight"] = block["blk.2.nextn.eh_proj.weight"]
        for name, value in {"join.enorm": 0.25, "join.hnorm": 0.5, "decoder.norm": 0.75}.items():
            expected[f"{name}.weight"] = torch.full([64], value)
        torch.testing.assert_close({name: found[name] + 0 for name in expected}, expected)
    with pytest.raises(specc.SpeccError, match="is a drafter, not a target"):
        load_source(alone)
    faulty = write(tmp_path / "faulty.gguf", *header, tensors | block | {"blk.2.other": torch.ones(1)})
    assert isinstance(read_pair(faulty, None, None, False)[1], Ngram)
    with pytest.raises(specc.SpeccError, match=r"no use for .*blk\.2\.other"):
        read_pair(faulty, "mtp", None, False)


@pytest.mark.slow
def test_speculation_with_two_files_gives_the_tokens_of_plain_decoding(tmp_path):
    model = tiny(**SIZES, num_hidden_layers=1)
    target = write_llama(tmp_path / "a.gguf", model=model, kind=Q8_0)
    draft = write_llama(tmp_path / "b.gguf", model=model, kind=gguf.GGMLQuantizationType.Q4_0)
    compiled = specc.compile(target, draft=draft, output=tmp_path / "out", max_draft_tokens=3)
    assert_speculation_changes_no_token(compiled, 3)
    result = compiled.generate("abba", max_tokens=16, draft_tokens=3, ignore_eos=True)
    assert len(result.stats.rounds) < 14  # so drafts were accepted


@pytest.mark.slow
@beyond_ci
@pytest.mark.filterwarnings("ignore:only .* of first drafts")
def test_a_quantized_hybrid_drafts_with_its_mtp_block(tmp_path):
    _, header, tensors, block = with_mtp()
    path = write(tmp_path / "a.gguf", *header, tensors | block, Q8_0)
    compiled = specc.compile(path, output=tmp_path / "out", max_draft_tokens=2)
    assert_speculation_changes_no_token(compiled, 2)
    result = compiled.generate(tokens(9), max_tokens=3, draft_tokens=2, ignore_eos=True)
    assert result.token_ids == generated(load_source(path).model.model, tokens(9), 3)
