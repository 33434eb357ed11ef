"""The name in a GGUF file of each of a transformers model's tensors."""

import re
from collections.abc import Iterable

from gguf import MODEL_ARCH_NAMES, get_tensor_name_map

# Endings that the converter respells before it looks in the `gguf` package's map.
_RESPELLED = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "expert_bias": "exp_probs_b.bias",
    "e_score_correction_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "in_proj_qkvz.weight": "ssm_in.weight",
    "eh_proj.weight": "nextn.eh_proj.weight",
    "enorm.weight": "nextn.enorm.weight",
    "hnorm.weight": "nextn.hnorm.weight",
    "shared_head.norm.weight": "nextn.shared_head_norm.weight",
    **{f"{each}_projection.weight": f"nextn.{each}_projection.weight" for each in ("pre", "post")},
}
# Qwen4's, which the package does not have yet.
_MIXER = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_RESPELLED |= {
    f"{module}.{part}.weight": f"{stored}_{stored_part}.weight"
    for module, stored in {
        **{"attn_hyper_connection": "hc_attn", "mlp_hyper_connection": "hc_ffn"},
        **{"mtp.hyper_connection_mixer": "nextn.hc_head", "model.hyper_connection_mixer": "output_hc"},
    }.items()
    for part, stored_part in (_MIXER | {"block_inject_weight": "inject"}).items()
}
_RESPELLED |= {
    **{f"indexer.{each}_layernorm.weight": f"indexer.{each}_norm.weight" for each in "qk"},
    **{f"ple.{each}_proj.weight": f"ple_{each}.weight" for each in ("key", "value")},
    **{f"ple.{x}.weight": f"ple_{x}.weight" for x in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{f"ngram_heads_{each}": f"ple.head_{each}" for each in ("offsets", "vocab_sizes")},
    **{"layer_multipliers": "ple.layer_multipliers", "index_qk_proj.weight": "indexer.qk.weight"},
}
_SUFFIXES = (".weight", ".bias")
_IN_A_BLOCK = re.compile(r"(blk\.\d+\.)?(.*)", re.DOTALL)


def stored_names(architecture: str, blocks: int, names: Iterable[str]) -> dict[str, str]:
    """One that GGUF has no name for keeps its own."""
    code = next(code for code, name in MODEL_ARCH_NAMES.items() if name == architecture)
    known = get_tensor_name_map(code, blocks)

    def stored(name: str) -> str:
        if name.endswith(".ngram_embedding.weight"):
            return "per_layer_token_embd.weight"
        if ending := next((each for each in _RESPELLED if f".{name}".endswith(f".{each}")), None):
            layer = re.match(r"model\.layers\.(\d+\.)", name)
            return (f"blk.{layer[1]}" if layer else "") + _RESPELLED[ending]
        return known.get_name(name if name.endswith(_SUFFIXES) else f"{name}.weight", _SUFFIXES) or name

    return {name: stored(name) for name in names}


def block_and_role(name: str) -> tuple[str, str]:
    """`blk.3.` and `attn_q.weight`. The first is empty outside the blocks."""
    match = _IN_A_BLOCK.fullmatch(name)
    assert match
    return match[1] or "", match[2]
