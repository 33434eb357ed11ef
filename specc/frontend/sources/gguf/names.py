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
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "in_proj_qkvz.weight": "ssm_in.weight",
    "eh_proj.weight": "nextn.eh_proj.weight",
    "enorm.weight": "nextn.enorm.weight",
    "hnorm.weight": "nextn.hnorm.weight",
    "shared_head.norm.weight": "nextn.shared_head_norm.weight",
}
_SUFFIXES = (".weight", ".bias")
_IN_A_BLOCK = re.compile(r"(blk\.\d+\.)?(.*)", re.DOTALL)


def stored_names(architecture: str, blocks: int, names: Iterable[str]) -> dict[str, str]:
    """One that GGUF has no name for keeps its own."""
    code = next(code for code, name in MODEL_ARCH_NAMES.items() if name == architecture)
    known = get_tensor_name_map(code, blocks)

    def stored(name: str) -> str:
        if name in ("pre_projection.weight", "post_projection.weight"):
            return f"nextn.{name}"
        if ending := next((each for each in _RESPELLED if name.endswith(f".{each}")), None):
            return f"blk.{name.split('.')[2]}.{_RESPELLED[ending]}"
        return known.get_name(name if name.endswith(_SUFFIXES) else f"{name}.weight", _SUFFIXES) or name

    return {name: stored(name) for name in names}


def block_and_role(name: str) -> tuple[str, str]:
    """`blk.3.` and `attn_q.weight`. The first is empty outside the blocks."""
    match = _IN_A_BLOCK.fullmatch(name)
    assert match
    return match[1] or "", match[2]
