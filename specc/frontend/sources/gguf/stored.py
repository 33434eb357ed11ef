"""Turns the bytes of a GGUF file's tensors into lazy tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from specc.frontend.sources.gguf.blocks import prequantized
from specc.ir.lazy import lazy
from specc.ir.schemes import WHOLE_ROW, Field, Prequantized, Quantized, Scheme


class LaterType(IntEnum):
    """Those that llama.cpp has, and version 0.19 of the `gguf` package lacks."""

    Q2_0 = 42
    F8_E4M3 = 43


# By a type's number: the type, and the weights and bytes of its block.
TYPES: dict[int, tuple[IntEnum, int, int]] = {
    **{kind: (kind, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()},
    LaterType.Q2_0: (LaterType.Q2_0, 64, 18),
    LaterType.F8_E4M3: (LaterType.F8_E4M3, 1, 1),
}
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
}
_HAVE_A_SCALE_APART = (GGMLQuantizationType.NVFP4, LaterType.F8_E4M3)
# For engines that quantize activations or the KV cache.
_UNNEEDED = (".input_scale", ".k_scale", ".v_scale")


@dataclass(frozen=True, eq=False, repr=False)
class StoredTensor:
    kind: IntEnum
    shape: tuple[int, ...]
    blocks: Tensor  # the bytes of each row


def lazy_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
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
    blocks, shape = stored.blocks, (len(stored.blocks), stored.shape[-1])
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
