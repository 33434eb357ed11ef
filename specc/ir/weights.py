"""The weight table. Equal tensors are one entry, whichever model they came from."""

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

    def stored(self) -> Tensor:
        return self.exact().to(getattr(torch, self.dtype))


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class WeightTable:
    def __init__(self) -> None:
        self._by_fingerprint: dict[object, list[Weight]] = {}
        self._count = 0

    def add(self, *parts: Tensor, dtype: str = "float32", any_precision: bool = False) -> Weight:
        """With `any_precision`, an equal entry is shared even if it is stored as another type."""
        parts = tuple(part.detach() for part in parts)
        candidates = self._by_fingerprint.setdefault(tuple(_fingerprint(part) for part in parts), [])
        for known in candidates:
            if (any_precision or known.dtype == dtype) and all(map(_same, known.parts, parts)):
                return known
        self._count += 1
        candidates.append(Weight(f"weight{self._count}", parts, dtype))
        return candidates[-1]


def _fingerprint(matrix: Tensor) -> object:
    sample = matrix[:: max(len(matrix) // 4, 1), :: max(matrix.shape[1] // 4, 1)]
    return matrix.shape, matrix.dtype, sample.double().numpy().tobytes()


def _same(left: Tensor, right: Tensor) -> bool:
    is_alias = left.data_ptr() == right.data_ptr() and left.stride() == right.stride()
    return is_alias or torch.equal(left, right)
