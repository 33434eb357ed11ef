"""Finds in a file the tensors that a model wants, in the shapes that it wants."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from specc.frontend.sources.gguf.configs import Settings
from specc.frontend.sources.gguf.families import Family
from specc.frontend.sources.gguf.names import block_and_role

Shapes = Mapping[str, Sequence[int]]
# The rows of several projections, which the converter may write as one tensor.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    **{f"hc_{each}_down_inject": (f"hc_{each}_down", f"hc_{each}_inject") for each in ("attn", "ffn")},
}


def take_tensors(
    stored: dict[str, Tensor], wanted: Shapes, family: Family, config: Settings
) -> dict[str, Tensor]:
    """Those of `wanted` that are there, under GGUF's names. They are removed from `stored`."""
    for name in list(stored):
        _unfuse(stored, name, wanted)

    def take(block: str, role: str) -> Tensor | None:
        if block + role in stored:
            return family.restore(role, stored.pop(block + role), config)
        if role not in family.joins:
            return None
        join, *roles = family.joins[role]
        first, second = (take(block, each) for each in roles)
        return None if first is None or second is None else join(first, second, config)

    found = {name: take(*block_and_role(name)) for name in wanted}
    return {name: _unsqueezed(each, wanted[name]) for name, each in found.items() if each is not None}


def _unfuse(stored: dict[str, Tensor], name: str, wanted: Shapes) -> None:
    block, role = block_and_role(name)
    stem, _, suffix = role.partition(".")
    parts = [f"{block}{each}.{suffix}" for each in _FUSED.get(stem, ())]
    if parts and all(each in wanted and each not in stored for each in parts):
        stored.update(zip(parts, stored.pop(name).split([wanted[each][0] for each in parts]), strict=True))


def _unsqueezed(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The converter drops dimensions of size 1."""
    ours, theirs = ([size for size in each if size != 1] for each in (tensor.shape, shape))
    return tensor.reshape(shape) if ours == theirs and tensor.shape != shape else tensor
