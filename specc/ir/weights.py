"""A model's table of weights, in which equal tensors are one entry."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from specc.ir.codes import Codes, codes_of, quick_to_read
from specc.ir.lazy import LazyTensor, identity, lazy, read
from specc.ir.schemes import is_quantized
from specc.ir.types import Type

_CHUNK_ELEMENTS = 1 << 20  # enough to hide the cost of each call into torch


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix stored as `dtype`: its `parts` one below the other, which stay in the source's files."""

    name: str
    parts: tuple[Tensor, ...]
    dtype: str

    @property
    def type(self) -> Type:
        return Type(None, sum(len(part) for part in self.parts), self.parts[0].shape[1], self.dtype)

    def codes(self) -> Codes | None:
        """The publisher's, if it is stored as those."""
        codes = codes_of(*self.parts) if is_quantized(self.dtype) else None
        return codes if codes and codes.scheme.name == self.dtype else None

    def exact(self) -> Tensor:
        """The source's values, read into memory."""
        return read(self.values())

    def values(self) -> Tensor:
        """As `exact`, but a large matrix is read only as far as it is used."""
        if len(self.parts) == 1:
            return self.parts[0]
        if sum(part.numel() for part in self.parts) <= _CHUNK_ELEMENTS:
            return torch.cat([read(part) for part in self.parts])
        dtype = reduce(torch.promote_types, (part.dtype for part in self.parts))
        return torch.cat([lazy(part).to(dtype) for part in self.parts])


def chunk_rows(width: int, multiple: int = 1) -> int:
    return max(_CHUNK_ELEMENTS // max(width * multiple, 1), 1) * multiple


def row_chunks(matrix: Tensor, multiple: int = 1) -> Iterator[Tensor]:
    """Reads a few rows at a time. All chunks but the last have a multiple of `multiple` rows."""
    step = chunk_rows(matrix.shape[1], multiple)
    matrix = quick_to_read(matrix) if len(matrix) > step else matrix
    return (read(matrix[start : start + step]) for start in range(0, len(matrix), step))


def project(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix.T` in the dtype of `x`, reading and widening a few rows of the matrix at a time."""
    if matrix.numel() <= _CHUNK_ELEMENTS or (matrix.dtype == x.dtype and not isinstance(matrix, LazyTensor)):
        return x @ read(matrix).to(x.dtype).T
    product, widened, done = x.new_empty(*x.shape[:-1], len(matrix)), None, 0
    for rows in row_chunks(matrix):
        if rows.dtype != x.dtype:
            # One buffer for all: faulting in fresh pages takes longer than the product.
            widened = torch.empty_like(rows, dtype=x.dtype) if widened is None else widened
            rows = widened[: len(rows)].copy_(rows)
        product[..., done : (done := done + len(rows))] = x @ rows.T
        del rows  # so that the next chunk is decoded into the same memory
    return product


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
    sample = read(matrix[len(matrix) // 2])[:: max(matrix.shape[1] // 16, 1)]
    return matrix.shape, matrix.dtype, sample.double().numpy().tobytes()


def _same(left: Tensor, right: Tensor) -> bool:
    return identity(left) == identity(right) or all(map(torch.equal, row_chunks(left), row_chunks(right)))
