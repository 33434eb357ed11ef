"""Writes `weights.bin`, a few rows at a time so that no second copy of the model is ever in memory."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from specc.codegen.layout import ALIGNMENT, PANEL, bytes_of, pitch_of, round_up
from specc.codegen.packing import packed, unpacked
from specc.ir.errors import CompileError
from specc.ir.quantization import BITS
from specc.ir.types import ITEM_BYTES
from specc.ir.weights import Weight
from specc.runtime.artifact import WEIGHTS_FILE

_CHUNK_ELEMENTS = 1 << 19


class WeightFile:
    """A matrix is stored by rows, or in panels of 32 rows that a matmul reads in one sweep.

    A panel is `[column][32]`; in bfloat16 it is `[column / 2][32][2]`, the order that `vdpbf16ps` takes.
    """

    def __init__(self) -> None:
        self._offsets: dict[tuple[Weight, bool], int] = {}
        self.size = 0
        self.asked: set[tuple[Weight, bool]] = set()  # a program that shares the file may empty this first

    def offset(self, weight: Weight, in_panels: bool = False) -> int:
        in_panels &= weight.dtype not in BITS  # those have a layout of their own
        if (weight, in_panels) not in self._offsets:
            self._offsets[weight, in_panels] = self.size
            self.size += stored_bytes(weight, in_panels)
        self.asked.add((weight, in_panels))
        return self._offsets[weight, in_panels]

    def write(self, folder: Path, progress: Callable[[float], None]) -> None:
        with (folder / WEIGHTS_FILE).open("wb") as file:
            for (weight, in_panels), offset in self._offsets.items():
                file.seek(offset)
                for rows in _chunks(weight):
                    stored = _panels(rows) if in_panels else rows
                    file.write(stored.contiguous().view(torch.uint8).numpy().data)
                progress(offset / self.size)
            file.truncate(self.size + 2 * ALIGNMENT)  # kernels read whole vectors

    def read(self, folder: Path, weight: Weight) -> Tensor:
        """The values that a quantized matrix has in the written file. Others are given unrounded."""
        if weight.dtype not in BITS:
            return weight.exact()
        size, offset = bytes_of(type_ := weight.type), self._offsets[weight, False]
        stored = torch.from_numpy(np.fromfile(folder / WEIGHTS_FILE, np.uint8, size, offset=offset))
        return unpacked(stored, type_.capacity, type_.width, weight.dtype)


def stored_bytes(weight: Weight, in_panels: bool) -> int:
    type_ = weight.type
    if in_panels:
        return round_up(type_.capacity, PANEL) * pitch_of(type_) * ITEM_BYTES[type_.dtype]
    return bytes_of(type_)


def _chunks(weight: Weight) -> Iterator[Tensor]:
    """Whole panels of padded rows, in the stored precision."""
    type_ = weight.type
    step = round_up(_CHUNK_ELEMENTS // type_.width + 1, PANEL)
    for start in range(0, type_.capacity, step):
        pieces, first = [], 0
        for part in weight.parts:
            if start - part.shape[0] < first < start + step:
                pieces.append(part[max(start - first, 0) : start + step - first])
            first += part.shape[0]
        exact = torch.cat(pieces)
        if type_.dtype in BITS:
            yield packed(
                functional.pad(exact, (0, pitch_of(type_) - type_.width, 0, -len(exact) % PANEL)), type_.dtype
            )
            continue
        rows = exact.to(getattr(torch, type_.dtype))
        if type_.dtype == "float16" and (rows.isinf() & exact.isfinite()).any():
            raise CompileError("some weights are too large for f16; compile with bf16 or f32 weights")
        yield functional.pad(rows, (0, pitch_of(type_) - type_.width))


def _panels(rows: Tensor) -> Tensor:
    rows = functional.pad(rows, (0, 0, 0, -len(rows) % PANEL)).contiguous()
    words = rows.view(torch.int32) if rows.dtype == torch.bfloat16 else rows
    return words.unflatten(0, (-1, PANEL)).mT
