"""Writes `weights.bin`, a few rows at a time so that no second copy of the model is ever in memory."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from specc.codegen.plan.layout import ALIGNMENT, PANEL, bytes_of, pitch_of, round_up
from specc.codegen.weights import fragments, packing
from specc.ir.codes import joined, zero_rows
from specc.ir.errors import CompileError
from specc.ir.lazy import lazy
from specc.ir.mapping import map_file
from specc.ir.quantization import quantize_fp8
from specc.ir.schemes import Quantized, is_quantized, scheme_of
from specc.ir.types import ITEM_BYTES, Type
from specc.ir.weights import Weight, chunk_rows, row_chunks
from specc.runtime.artifact import WEIGHTS_FILE
from specc.runtime.artifact.huge_pages import cache_in_huge_pages

_MOST_THREADS = 8  # more would wait for the GIL


class WeightFile:
    """A matrix is stored plainly, or tiled for the matmul that reads it.

    Tiled floats are for a CPU: panels of 32 rows, each `[column][32]`, or in bfloat16 `[column / 2][32][2]`,
    the order that `vdpbf16ps` takes. Tiled codes are for a GPU (`fragments`), and plain ones are as `packing`
    has them.
    """

    def __init__(self) -> None:
        self.offsets: dict[tuple[Weight, bool], int] = {}
        self.size = 0
        self.asked: set[tuple[Weight, bool]] = set()  # a program that shares the file may empty this first

    def offset(self, weight: Weight, is_tiled: bool = False) -> int:
        key = weight, is_tiled
        if key not in self.offsets:
            self.offsets[key] = self.size
            self.size += stored_bytes(*key)
        self.asked.add(key)
        return self.offsets[key]

    def write(self, folder: Path, progress: Callable[[float], None]) -> None:
        path = folder / WEIGHTS_FILE
        with path.open("wb") as file:
            file.truncate(self.size + 2 * ALIGNMENT)  # kernels read whole vectors

        def write_matrix(key: tuple[Weight, bool], offset: int) -> int:
            with path.open("r+b") as file:
                file.seek(offset)
                for chunk in _chunks(*key):
                    cache_in_huge_pages(file, chunk.nbytes)
                    file.write(chunk.numpy().data)
            return offset

        # One matrix for each thread, since chunks are too small for torch to share out.
        threads = torch.get_num_threads()
        pool = ThreadPoolExecutor(min(threads, _MOST_THREADS), initializer=lambda: torch.set_num_threads(1))
        try:
            for offset in pool.map(write_matrix, self.offsets, self.offsets.values()):
                progress(offset / self.size)
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)

    def reader(self, folder: Path) -> Callable[[Weight], Tensor]:
        """Gives the values that a quantized matrix has in the written file, and others unrounded."""
        file = map_weight_file(folder)

        def values(weight: Weight) -> Tensor:
            if not is_quantized(weight.dtype):
                return weight.values()
            is_tiled = (weight, True) in self.offsets
            return lazy(Packed(file[self.offsets[weight, is_tiled] :], weight.type, is_tiled))

        return values


@dataclass(frozen=True, eq=False)
class Packed:
    """The encoding of the quantized matrix that `stored` starts with."""

    stored: Tensor
    type: Type
    is_tiled: bool = False
    dtype = torch.float32

    @property
    def shape(self) -> tuple[int, int]:
        return self.type.capacity, self.type.width

    def decode(self, start: int, stop: int) -> Tensor:
        is_tiled, first = self.is_tiled, start - start % PANEL
        stored = self.stored[_bytes_in_file(replace(self.type, capacity=first), is_tiled) :]
        layout = fragments if is_tiled else packing
        rows = layout.unpacked(stored, stop - first, self.type.width, scheme_of(self.type.dtype))
        return rows.values()[start - first :]


def map_weight_file(folder: Path) -> Tensor:
    return torch.frombuffer(map_file(folder / WEIGHTS_FILE), dtype=torch.uint8)


def stored_bytes(weight: Weight, is_tiled: bool) -> int:
    return _bytes_in_file(weight.type, is_tiled)


def _bytes_in_file(type_: Type, is_tiled: bool) -> int:
    if not is_tiled:
        return bytes_of(type_)
    if is_quantized(type_.dtype):
        return fragments.stored_bytes(round_up(type_.capacity, PANEL), type_.width, scheme_of(type_.dtype))
    return round_up(type_.capacity, PANEL) * pitch_of(type_) * ITEM_BYTES[type_.dtype]


def _chunks(weight: Weight, is_tiled: bool) -> Iterator[Tensor]:
    """A publisher's codes are only repacked."""
    if (codes := weight.codes()) is None:
        yield from (encoded(rows, weight.type, is_tiled) for rows in row_chunks(weight.values(), PANEL))
        return
    assert not codes.is_reordered, "order_columns has not run"
    (count, width), layout = codes.shape, fragments if is_tiled else packing
    for start in range(0, count, step := chunk_rows(width, PANEL)):
        rows = codes.read(start, min(start + step, count))
        if missing := -len(rows.codes) % PANEL:
            rows = joined([rows, zero_rows(codes.scheme, missing, width)])
        yield layout.packed(rows).flatten()


def encoded(exact: Tensor, type_: Type, is_tiled: bool) -> Tensor:
    """The bytes of some rows of a matrix. All but the last rows come in whole panels."""
    has_codes = is_quantized(type_.dtype)
    padding = 0, pitch_of(type_) - type_.width, 0, -len(exact) % PANEL * (has_codes or is_tiled)
    padded = functional.pad(exact, padding) if any(padding) else exact
    if has_codes:
        return (fragments if is_tiled else packing).packed(_quantized(padded, type_.dtype)).flatten()
    rows = padded.to(getattr(torch, type_.dtype)).contiguous()
    if type_.dtype == "float16" and (rows.isinf() & padded.isfinite()).any():
        raise CompileError("some weights are too large for f16; compile with bf16 or f32 weights")
    if is_tiled:
        words = rows.view(torch.int32) if rows.dtype == torch.bfloat16 else rows
        rows = words.unflatten(0, (-1, PANEL)).mT
    return rows.flatten().contiguous().view(torch.uint8)


def _quantized(rows: Tensor, dtype: str) -> Quantized:
    if dtype == "fp8":
        return quantize_fp8(rows)
    from specc.codegen.weights.quantizer import quantize  # imports TVM, which reading the file does not need

    return quantize(rows, dtype)
