"""The inner loops of the matmul on quantized weights of any scheme.

Reads   activations as `activations` packs them, and a few panels of 32 outputs (see `packing`)
Writes  `[panel][row][32]` sums. Each adds its groups in order, whatever the other rows
Why     a tile of rows keeps its sums in registers, and shares each unpacked vector. A lone tile unpacks codes
        as it goes. For more rows, a chunk of blocks is first unpacked into L1, once for them all
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from operator import add

from specc.codegen.tvm.builder import (
    Expr,
    Function,
    Pointer,
    bits_as,
    cast,
    ceil_div,
    div,
    equal,
    smaller,
)
from specc.codegen.tvm.kernel import Library
from specc.codegen.tvm.kernels.activations import Activations
from specc.codegen.tvm.kernels.dots import Sums, dot_for
from specc.codegen.tvm.kernels.panels import PREFETCH_DISTANCE, Panels, clear, fetch_distance
from specc.codegen.tvm.kernels.stored_blocks import StoredPanel
from specc.codegen.tvm.kernels.unpacked_blocks import BlockInScratch, UnpackedBlock, Unpacking
from specc.codegen.tvm.maths import multiply_add
from specc.codegen.weights import packing
from specc.codegen.weights.packing import BLOCK, LINE, PANEL
from specc.ir.schemes import Scheme, is_quantized, scheme_of

_TYPICAL_WIDTH = 2048


def panels_for(library: Library, dtype: str) -> "Panels | QuantizedPanels":
    return QuantizedPanels(library, scheme_of(dtype)) if is_quantized(dtype) else Panels(library, dtype)


@dataclass(frozen=True)
class QuantizedPanels:
    library: Library
    scheme: Scheme
    block_columns = BLOCK

    @cached_property
    def _x(self) -> Activations:
        return Activations(dot_for(self.library.isa, self.scheme))

    def row_bytes(self, blocks: int) -> int:
        return self._x.row_bytes(blocks)

    def panel_bytes(self, pitch: int) -> int:
        return packing.panel_bytes(pitch, self.scheme)

    def packer(self) -> str:
        """(x, pitch, width, rows, packed, first row, end row, blocks)"""
        return self.library.routine(f"pack_{self._x.name}", 8, self._x.pack)

    def multiplier(self) -> str:
        """(packed, rows, blocks, panel, bytes to the next panel, panels, sums)"""
        return self.library.routine(
            f"panel_{self.scheme.name}", 7, lambda f, *parameters: _Sweep(f, self._x, *parameters).write()
        )


class _Sweep:
    """All the rows over a few panels."""

    def __init__(self, f: Function, x: Activations, *parameters: Expr) -> None:
        packed, self._rows, self._blocks, self._first_panel, self._gap, self._streams, sums = parameters
        self._f, self._x, self._dot = f, x, x.dot
        self._packed, self._sums = f.pointer(packed, "int32"), f.pointer(sums, "float32")
        # With a block's share of the panel's head.
        self._stride = packing.panel_bytes(_TYPICAL_WIDTH, x.dot.scheme) * BLOCK // _TYPICAL_WIDTH
        self._distance = f.let(fetch_distance(self._streams))

    def write(self) -> None:
        f, most = self._f, self._dot.lone_tile_rows
        clear(f, self._sums, self._streams * self._rows)
        for count in range(1, most + 1):
            with f.when(equal(self._rows, count)):
                self._lone_tile(count)
        with f.when(self._rows > most), self._panels() as (panel, sums):
            self._many_tiles(self._dot.tile_rows, panel, sums)

    def _lone_tile(self, count: int) -> None:
        f = self._f
        with self._chunks() as (first, end), f.loop(first, end) as block, self._panels() as (panel, sums):
            self._fetch(panel.first_block + self._distance + block * self._stride, self._stride)
            self._add_block(sums, 0, count, first, block, Unpacking(f, self._dot.for_lone_tile, panel, block))

    def _many_tiles(self, most: int, panel: StoredPanel, sums: Pointer) -> None:
        f, size = self._f, BlockInScratch.size(self._dot)
        scratch, whole = f.on_stack(self._x.chunk * size, "int32"), f.let(div(self._rows, most) * most)
        share = f.let(ceil_div(self._stride, ceil_div(self._rows, most)))

        def add_chunk(row: Expr, count: int) -> None:
            with f.loop(first, end) as block:
                self._fetch(fetched.get(), -(-self._stride // 2))
                fetched.add(share)
                unpacked = BlockInScratch(self._dot, scratch + (block - first) * size)
                self._add_block(sums, row, count, first, block, unpacked)

        with self._chunks() as (first, end):
            fetched = f.cell(panel.first_block + PREFETCH_DISTANCE + first * self._stride)
            with f.loop(first, end) as block:
                unpacked = BlockInScratch(self._dot, scratch + (block - first) * size)
                unpacked.fill(Unpacking(f, self._dot, panel, block))
            with f.loop(0, whole, most) as row:
                add_chunk(row, most)
            for count in range(1, most):
                with f.when(equal(self._rows - whole, count)):
                    add_chunk(whole, count)

    @contextmanager
    def _panels(self) -> Iterator[tuple[StoredPanel, Pointer]]:
        with self._f.loop(0, self._streams) as stream:
            address = self._f.let(self._first_panel + stream * self._gap)
            sums = self._sums + self._f.let(stream * self._rows * PANEL)
            yield StoredPanel(self._f, self._dot.scheme, address, self._blocks), sums

    @contextmanager
    def _chunks(self) -> Iterator[tuple[Expr, Expr]]:
        with self._f.loop(0, self._blocks, self._x.chunk) as first:
            yield first, self._f.let(smaller(first + self._x.chunk, self._blocks))

    def _fetch(self, start: Expr, size: int) -> None:
        for line in range(0, size, LINE):
            self._f.prefetch(start + line)

    def _add_block(
        self, sums: Pointer, row: Expr, count: int, first: Expr, block: Expr, weights: UnpackedBlock
    ) -> None:
        x, dot = self._x, self._dot
        words = self._packed + x.place(self._rows, row, first, block)
        rows = [words + i * x.row_words for i in range(count)]
        vectors = PANEL // dot.lanes
        while vectors * count > dot.registers_for_sums:
            vectors //= 2
        for start in range(0, PANEL, vectors * dot.lanes):
            lanes = range(start, start + vectors * dot.lanes, dot.lanes)
            for group in range(dot.groups):
                dots = self._dots(rows, lanes, group, weights)
                self._add_group(sums + row * PANEL, rows, group, weights, dots)

    def _dots(self, rows: list[Pointer], lanes: range, group: int, weights: UnpackedBlock) -> Sums:
        f, dot, chains = self._f, weights.dot, []
        columns = BLOCK // dot.groups
        for column in range(group * columns, (group + 1) * columns, dot.chain):
            starts = [self._word(each, self._x.start_at(column)) if dot.centre else None for each in rows]
            words = range(column * dot.words // BLOCK, (column + dot.chain) * dot.words // BLOCK)
            sums = dot.chain_sums(f, rows, starts, words, lanes, weights.operand)
            chains.append({key: f.let(dot.finish(each)) for key, each in sums.items()})
        return {key: reduce(add, (each[key] for each in chains)) for key in chains[0]}

    def _add_group(
        self, sums: Pointer, rows: list[Pointer], group: int, weights: UnpackedBlock, dots: Sums
    ) -> None:
        x, dot = self._x, self._dot
        word, factors = cache(lambda i, at: self._word(rows[i], at)), cache(partial(weights.factors, group))
        for (i, lane), products in dots.items():
            totals, (scale, *offset) = sums + i * PANEL + lane, factors(lane)
            total = totals.vector(0, dot.lanes)
            if offset:
                total = multiply_add(dot.isa, offset[0], bits_as(word(i, x.sum_at(group)), "float32"), total)
            if dot.is_whole:
                products = cast(products, "float32") * bits_as(word(i, x.step_at), "float32")
            totals.set_vector(0, multiply_add(dot.isa, products, scale, total))

    def _word(self, row: Pointer, at: int) -> Expr:
        return self._dot.in_every_lane(self._f, row, at)
