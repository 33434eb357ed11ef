"""A model's table of weights, in which equal tensors are one entry."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specc.ir.types import Type


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix stored as `dtype`: its `parts` one below the other, which stay views of the source."""

    name: str
    parts: tuple[Tensor, ...]
    dtype: str

    @property
    def type(self) -> Type:
        return Type(None, sum(len(part) for part in self.parts), self.parts[0].shape[1], self.dtype)

    def exact(self) -> Tensor:
        return self.parts[0] if len(self.parts) == 1 else torch.cat(self.parts)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class WeightTable:
    def __init__(self, target: "WeightTable | None" = None) -> None:
        """A drafter's table knows its `target`'s."""
        self.target, self._count = target, 0
        self._by_fingerprint: dict[object, list[Weight]] = {}

    def add(self, *parts: Tensor, dtype: str = "float32") -> Weight:
        parts = tuple(part.detach() for part in parts)
        if (weight := self.find(parts, dtype)) is None:
            self._count += 1
            weight = Weight(f"{'draft_' if self.target else ''}weight{self._count}", parts, dtype)
            self._by_fingerprint.setdefault(tuple(map(_fingerprint, parts)), []).append(weight)
        return weight

    def discard(self, weight: Weight) -> None:
        self._by_fingerprint[tuple(map(_fingerprint, weight.parts))].remove(weight)

    def holds(self, weight: Weight) -> bool:
        return self.find(weight.parts, weight.dtype) is weight

    def find(self, parts: tuple[Tensor, ...], dtype: str | None) -> Weight | None:
        """With no `dtype`, the entry may be stored as any."""
        for known in self._by_fingerprint.get(tuple(map(_fingerprint, parts)), []):
            if dtype in (None, known.dtype) and all(map(_same, known.parts, parts)):
                return known
        return None


def _fingerprint(matrix: Tensor) -> object:
    sample = matrix[:: max(len(matrix) // 4, 1), :: max(matrix.shape[1] // 4, 1)]
    return matrix.shape, matrix.dtype, sample.double().numpy().tobytes()


def _same(left: Tensor, right: Tensor) -> bool:
    is_alias = left.data_ptr() == right.data_ptr() and left.stride() == right.stride()
    return is_alias or torch.equal(left, right)
