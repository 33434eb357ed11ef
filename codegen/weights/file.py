"""Writes `weights.bin`, a few rows at a time so that no second copy of the model is ever in memory."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from specc.codegen.plan.layout import ALIGNMENT, PANEL, bytes_of, pitch_of, round_up
from specc.codegen.weights import fragments, packing
from specc.ir.errors import CompileError
from specc.ir.quantization import BITS
from specc.ir.types import ITEM_BYTES, Type
from specc.ir.weights import Weight
from specc.runtime.artifact import WEIGHTS_FILE

_CHUNK_ELEMENTS = 1 << 19


class WeightFile:
    """A matrix is stored plainly, or tiled for the matmul that reads it.

    Tiled floats are for a CPU: panels of 32 rows, each `[column][32]`, or in bfloat16 `[column / 2][32][2]`,
    the order that `vdpbf16ps` takes. Tiled codes are for a GPU (`fragments`), and plain ones are as `packing`
    has them. fp8 has only the tiled form.
    """

    def __init__(self) -> None:
        self.offsets: dict[tuple[Weight, bool], int] = {}
        self.size = 0
        self.asked: set[tuple[Weight, bool]] = set()  # a program that shares the file may empty this first

    def offset(self, weight: Weight, is_tiled: bool = False) -> int:
        key = weight, is_tiled or weight.dtype == "fp8"
        if key not in self.offsets:
            self.offsets[key] = self.size
            self.size += stored_bytes(*key)
        self.asked.add(key)
        return self.offsets[key]

    def write(self, folder: Path, progress: Callable[[float], None]) -> None:
        with (folder / WEIGHTS_FILE).open("wb") as file:
            for (weight, is_tiled), offset in self.offsets.items():
                file.seek(offset)
                for rows in _chunks(weight):
                    file.write(encoded(rows, weight.type, is_tiled).numpy().data)
                progress(offset / self.size)
            file.truncate(self.size + 2 * ALIGNMENT)  # kernels read whole vectors

    def read(self, folder: Path, weight: Weight) -> Tensor:
        """The values that a quantized matrix has in the written file. Others are given unrounded."""
        if weight.dtype not in BITS:
            return weight.exact()
        key = weight, (weight, True) in self.offsets
        stored = np.fromfile(folder / WEIGHTS_FILE, np.uint8, stored_bytes(*key), offset=self.offsets[key])
        return dequantized(torch.from_numpy(stored), weight.type, key[1])


def stored_bytes(weight: Weight, is_tiled: bool) -> int:
    type_ = weight.type
    if not is_tiled:
        return bytes_of(type_)
    if type_.dtype in BITS:
        return (
            round_up(type_.capacity, PANEL) // fragments.SLAB * fragments.slab_bytes(type_.width, type_.dtype)
        )
    return round_up(type_.capacity, PANEL) * pitch_of(type_) * ITEM_BYTES[type_.dtype]


def encoded(exact: Tensor, type_: Type, is_tiled: bool) -> Tensor:
    """The bytes of some rows of a matrix. All but the last rows come in whole panels."""
    is_quantized = type_.dtype in BITS
    pitch = round_up(type_.width, fragments.BLOCK) if is_quantized and is_tiled else pitch_of(type_)
    padded = functional.pad(
        exact, (0, pitch - type_.width, 0, -len(exact) % PANEL * (is_quantized or is_tiled))
    )
    if is_quantized:
        return (fragments if is_tiled else packing).packed(padded, type_.dtype).flatten()
    rows = padded.to(getattr(torch, type_.dtype)).contiguous()
    if type_.dtype == "float16" and (rows.isinf() & padded.isfinite()).any():
        raise CompileError("some weights are too large for f16; compile with bf16 or f32 weights")
    if is_tiled:
        words = rows.view(torch.int32) if rows.dtype == torch.bfloat16 else rows
        rows = words.unflatten(0, (-1, PANEL)).mT
    return rows.flatten().contiguous().view(torch.uint8)


def dequantized(stored: Tensor, type_: Type, is_tiled: bool = False) -> Tensor:
    layout = fragments if is_tiled or type_.dtype == "fp8" else packing
    return layout.unpacked(stored, type_.capacity, type_.width, type_.dtype)


def _chunks(weight: Weight) -> Iterator[Tensor]:
    type_ = weight.type
    step = round_up(_CHUNK_ELEMENTS // type_.width + 1, PANEL)
    for start in range(0, type_.capacity, step):
        pieces, first = [], 0
        for part in weight.parts:
            if start - part.shape[0] < first < start + step:
                pieces.append(part[max(start - first, 0) : start + step - first])
            first += part.shape[0]
        yield torch.cat(pieces)
