"""The inner loops of the matmul on int8 and int4 weights.

Reads   activations that are rounded a group at a time, and one panel of 32 outputs (see `packing`)
Writes  `[rows][32]` sums. Each adds its groups in order, whatever the other rows
Why     a block's codes are unpacked into registers once, and then every row passes by them
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tvm import tirx

from specc.codegen.plan.layout import PANEL, round_up
from specc.codegen.tvm.builder import (
    LANES,
    Expr,
    Function,
    Pointer,
    bits_as,
    cast,
    ceil_div,
    div,
    equal,
    lanes_below,
    larger,
    like,
    mod,
    select,
    smaller,
    splat,
)
from specc.codegen.tvm.kernel import Library, Matrix
from specc.codegen.tvm.kernels.integer_dots import IntegerDot, constant
from specc.codegen.tvm.kernels.panels import LINE, PREFETCH_DISTANCE, Panels
from specc.codegen.tvm.maths import across_lanes, intrinsic, lane_sum, multiply_add, rounded
from specc.codegen.weights.packing import GRID_BYTES, block_bytes, words_in_a_group
from specc.ir.quantization import BITS, GROUP, LEAST_STEP, STEP_SHIFT, ZERO_BITS, zero_unit

_TILE_ROWS = 32  # whose sums and current activations stay in L1


def panels_for(library: Library, dtype: str) -> "Panels | QuantizedPanels":
    return (QuantizedPanels if dtype in BITS else Panels)(library, dtype)


class _Outputs(NamedTuple):
    """A vector of them, over one group."""

    codes: list[Expr]
    step: Expr
    offset: Expr


@dataclass(frozen=True)
class QuantizedPanels:
    """A packed row is `[group]` of 32 whole numbers, their step, and the sum of their values."""

    library: Library
    dtype: str
    block_columns = GROUP

    @cached_property
    def _dot(self) -> IntegerDot:
        return IntegerDot(self.library.isa, self.dtype)

    @property
    def _words(self) -> int:
        return GROUP // (4 if self._dot.activations == "int8" else 2)

    def row_bytes(self, blocks: int) -> int:
        """An odd number of lines, so that rows fall in different sets of the cache."""
        return round_up(4 * (self._words + 2) * blocks, 2 * LINE) + LINE

    def panel_elements(self, pitch: int) -> int:
        return pitch // GROUP * block_bytes(self.dtype)

    def packer(self) -> str:
        """(x, pitch, width, rows, packed, first row, end row, blocks)"""
        return self.library.routine(f"pack_{self._dot.activations}", 8, self._pack)

    def multiplier(self) -> str:
        """(packed, rows, blocks, panel, sums)"""
        return self.library.routine(f"panel_{self.dtype}", 5, self._multiply)

    def _row_words(self, blocks: Expr) -> Expr:
        return ceil_div(blocks * (self._words + 2), LINE // 2) * (LINE // 2) + LINE // 4

    def _pack(self, f: Function, *parameters: Expr) -> None:
        x, pitch, width, _, packed, first_row, end_row, blocks = parameters
        source, words, row_words = (
            f.pointer(x, "float32"),
            f.pointer(packed, "int32"),
            self._row_words(blocks),
        )
        kind, order = self._dot.activations, self._dot.column_order
        top, half = 127.0 if kind == "int8" else 32767.0, self._words // 2
        with f.loop(first_row, end_row) as row, f.loop(0, blocks) as block:
            columns = [block * GROUP + i for i in range(0, GROUP, LANES)]
            parts = [
                f.let(select(lanes_below(at, width), source.vector(row * pitch + at), 0.0)) for at in columns
            ]
            peak = across_lanes(f, larger(*(intrinsic("fabs", each) for each in parts)), larger)
            step = f.let(larger(peak * like(peak, 1 / top), 1e-30))
            scale = f.let(splat(like(step, 1.0) / step))
            wholes = [rounded(f, each * scale) for each in parts]
            group = words + row * row_words + block * (self._words + 2)
            for i, (_, whole) in enumerate(wholes):
                ordered = tirx.Shuffle([whole], [at + each for at in range(0, LANES, 4) for each in order])
                group.set_vector(i * half, tirx.reinterpret(f"int32x{half}", cast(ordered, kind)))
            group[self._words] = bits_as(step, "int32")
            # From the floats, so that a NaN among them reaches the result.
            group[self._words + 1] = bits_as(lane_sum(f, wholes[0][0] + wholes[1][0]) * step, "int32")

    def _multiply(self, f: Function, packed: Expr, rows: Expr, blocks: Expr, panel: Expr, sums: Expr) -> None:
        size, totals, row_words = block_bytes(self.dtype), f.pointer(sums, "float32"), self._row_words(blocks)
        with f.loop(0, rows * PANEL, LANES) as at:
            totals.set_vector(at, splat(0.0))
        tiles = f.let(ceil_div(rows, _TILE_ROWS))
        ahead = f.let(select(equal(tiles, 1), PREFETCH_DISTANCE, blocks * size))
        lanes, x = self._dot.lanes, f.pointer(packed, "int32")
        # 32 registers hold a whole panel's codes as bytes. Two rows hide the latency of VNNI's sums.
        vectors = 2 if lanes == 16 and self._dot.activations == "int8" else 1
        together = 2 if self.library.isa.has_vnni else 1
        with f.loop(0, rows, _TILE_ROWS) as first, f.loop(0, blocks) as block:
            start, end = f.let(panel + block * size), f.let(smaller(first + _TILE_ROWS, rows))
            words, grids = f.pointer(start, "int32"), f.pointer(start + size - PANEL * GRID_BYTES, "uint16")
            with f.loop(0, PANEL, vectors * lanes) as lane:
                for line in range(0, size * vectors * lanes // PANEL, LINE):
                    f.prefetch(start + ahead + lane * (size // PANEL) + line)
                outputs = [
                    self._unpacked(f, words + lane + i * lanes, grids + lane + i * lanes)
                    for i in range(vectors)
                ]
                whole = f.let(end - mod(end - first, together))
                for low, high, count in ((first, whole, together), (whole, end, 1))[:together]:
                    with f.loop(low, high, count) as row:
                        groups = [x + (row + i) * row_words + block * (self._words + 2) for i in range(count)]
                        self._add(f, totals + row * PANEL + lane, groups, outputs)

    def _unpacked(self, f: Function, words: Pointer, grids: Pointer) -> _Outputs:
        stored = (words.vector(i * PANEL, self._dot.lanes) for i in range(words_in_a_group(self.dtype)))
        codes = [each for word in stored for each in self._dot.operands(f, word)]
        return _Outputs(codes, *_grid(f, grids.vector(0, self._dot.lanes), self.dtype))

    def _add(self, f: Function, totals: Pointer, groups: list[Pointer], outputs: list[_Outputs]) -> None:
        isa, lanes = self.library.isa, self._dot.lanes
        rows = [[tirx.Broadcast(cast(x[i], "int32"), lanes) for i in range(self._words + 2)] for x in groups]
        dots = iter(self._dot.totals(f, [(each.codes, row[:-2]) for row in rows for each in outputs]))
        for number, (*_, x_step, x_sum) in enumerate(rows):
            for i, each in enumerate(outputs):
                total, products = (
                    totals + number * PANEL + i * lanes,
                    cast(next(dots), "float32") * bits_as(x_step, "float32"),
                )
                shifted = multiply_add(isa, each.offset, bits_as(x_sum, "float32"), total.vector(0, lanes))
                total.set_vector(0, multiply_add(isa, products, each.step, shifted))


def read_row(f: Function, out: Pointer, table: Matrix, entry: Expr) -> None:
    dtype, groups = table.shape.dtype, table.shape.pitch // GROUP
    size, lane, bits = block_bytes(dtype), f.let(mod(entry, PANEL)), BITS[dtype]
    with f.loop(0, groups) as group:
        start = f.let((table.data + (div(entry, PANEL) * groups + group) * size).address())
        grid = f.pointer(start + size - PANEL * GRID_BYTES, "uint16")[lane]
        step, offset = _grid(f, tirx.Broadcast(grid, 4), dtype)
        for word in range(words_in_a_group(dtype)):
            four = cast(f.pointer(start, "uint8").vector(4 * (word * PANEL + lane), 4), "int32")
            for i, shift in enumerate(range(0, 8, bits)):
                codes = (four >> constant(shift, "int32", 4)) & constant((1 << bits) - 1, "int32", 4)
                out.set_vector(
                    group * GROUP + word * 32 // bits + 4 * i, cast(codes, "float32") * step + offset
                )


def _grid(f: Function, grids: Expr, dtype: str) -> tuple[Expr, Expr]:
    """The step, and the value of code 0."""
    wide = f.let(cast(grids, "int32"))
    zeros = f.let(wide & like(wide, (1 << ZERO_BITS) - 1))
    step = f.let(
        bits_as(((wide - zeros) << like(wide, STEP_SHIFT - ZERO_BITS)) + like(wide, LEAST_STEP), "float32")
    )
    return step, f.let(cast(zeros, "float32") * like(step, -zero_unit(dtype)) * step)
