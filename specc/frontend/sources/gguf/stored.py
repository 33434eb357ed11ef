"""A tensor in a GGUF file, whose rows and columns can be put in another order without reading it."""

from dataclasses import dataclass, replace

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from specc.frontend.sources.gguf.blocks import prequantized
from specc.ir.lazy import lazy

_DTYPES = {
    GGMLQuantizationType[name]: dtype
    for name, dtype in {
        **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
        **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    }.items()
}


@dataclass(frozen=True, eq=False, repr=False)
class StoredTensor:
    kind: GGMLQuantizationType
    shape: tuple[int, ...]
    blocks: Tensor  # the bytes of each row
    row_order: Tensor | None = None  # the stored row of each of ours
    column_order: Tensor | None = None  # as for `Prequantized`

    @property
    def is_quantized(self) -> bool:
        return self.kind not in _DTYPES

    def take(self, indices: Tensor) -> "StoredTensor":
        """Of a matrix's rows, or of a vector's elements."""
        if len(self.shape) == 1:
            values = self.tensor()[indices]
            kind = GGMLQuantizationType.F32 if self.is_quantized else self.kind
            return StoredTensor(kind, tuple(values.shape), values.view(torch.uint8)[None])
        order = indices if self.row_order is None else self.row_order[indices]
        return replace(self, shape=(len(order), self.shape[-1]), row_order=order)

    def with_columns(self, order: Tensor) -> "StoredTensor":
        return replace(self, column_order=order)

    def tensor(self) -> Tensor:
        """A view of the file if that is possible, and otherwise lazy."""
        shape = (len(self.blocks if self.row_order is None else self.row_order), self.shape[-1])
        if self.is_quantized:
            encoding = prequantized(self.kind, shape, self.read_blocks)
            matrix: Tensor = lazy(replace(encoding, column_order=self.column_order))
        elif self.row_order is None and self.column_order is None:
            matrix = self.blocks.view(_DTYPES[self.kind])
        else:
            matrix = lazy(_ReorderedFloats(self, shape, _DTYPES[self.kind]))
        return matrix if len(self.shape) == 2 else matrix.view(self.shape)

    def read_blocks(self, start: int, stop: int) -> Tensor:
        if self.row_order is None:
            return self.blocks[start:stop]
        return self.blocks.index_select(0, self.row_order[start:stop])


@dataclass(frozen=True, eq=False)
class _ReorderedFloats:
    stored: StoredTensor
    shape: tuple[int, int]
    dtype: torch.dtype

    def decode(self, start: int, stop: int) -> Tensor:
        values, order = self.stored.read_blocks(start, stop).view(self.dtype), self.stored.column_order
        return values if order is None else values[:, order.argsort()]
