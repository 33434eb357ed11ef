"""A GGUF file as plain values and lazy tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from specc.frontend.sources.files import FETCH_AGAIN
from specc.frontend.sources.gguf.blocks import prequantized
from specc.frontend.sources.gguf.header import LaterType, StoredTensor, read_headers
from specc.frontend.sources.messages import refusing
from specc.ir.lazy import lazy
from specc.ir.schemes import WHOLE_ROW, Field, Prequantized, Quantized, Scheme

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
}
_HAVE_A_SCALE_APART = (GGMLQuantizationType.NVFP4, LaterType.F8_E4M3)
# For engines that quantize activations or the KV cache.
_UNNEEDED = (".input_scale", ".k_scale", ".v_scale")


@dataclass(frozen=True, repr=False)
class Container:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def read_container(path: Path) -> Container:
    """`path` is the only file, or the first shard. No tensor is read."""
    metadata, stored = read_headers(path)
    with refusing(path, "is damaged", FETCH_AGAIN):
        return Container(metadata, _lazy_tensors(stored))


def _lazy_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    """A scale that is stored beside a matrix becomes a part of it."""
    scale_of = {
        name: name.removesuffix("weight") + "scale"
        for name, each in stored.items()
        if each.kind in _HAVE_A_SCALE_APART
    }
    scales = set(scale_of.values())
    return {
        name: _tensor(each, stored.get(scale_of[name]) if name in scale_of else None)
        for name, each in stored.items()
        if name not in scales and not name.endswith(_UNNEEDED)
    }


def _tensor(stored: StoredTensor, scale: StoredTensor | None = None) -> Tensor:
    shape = math.prod(stored.shape[:-1]), stored.shape[-1]
    blocks = torch.frombuffer(stored.data, dtype=torch.uint8).view(shape[0], -1)
    if dtype := _DTYPES.get(stored.kind.name):
        return blocks.view(dtype).view(stored.shape)
    if stored.kind is LaterType.F8_E4M3:
        bare = Scheme(8, (), is_float=True)
        matrix = Prequantized(bare, shape, lambda start, stop: Quantized(bare, blocks[start:stop], ()))
    else:
        matrix = prequantized(stored.kind, shape, lambda start, stop: blocks[start:stop])
    if scale is not None or not matrix.scheme.scales:
        matrix = _scaled(matrix, torch.ones(1) if scale is None else _tensor(scale).float().flatten())
    return lazy(matrix).view(stored.shape)


def _scaled(matrix: Prequantized, factors: Tensor) -> Prequantized:
    """There is a factor for the whole, or for each expert. Its scheme has no fields but scales."""
    scheme = replace(matrix.scheme, scales=(*matrix.scheme.scales, Field("f32", WHOLE_ROW)))
    rows, rest = divmod(matrix.shape[0], len(factors))
    if rest:
        raise ValueError(f"{len(factors)} scales for {matrix.shape[0]} rows")

    def read(start: int, stop: int) -> Quantized:
        part = matrix.read(start, stop)
        return Quantized(
            scheme, part.codes, [*part.numbers, factors[torch.arange(start, stop) // rows, None]]
        )

    return Prequantized(scheme, matrix.shape, read)
