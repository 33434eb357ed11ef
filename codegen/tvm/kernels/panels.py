"""The inner loops of the matmul, which all shapes share.

Reads   activations packed in tiles of a few rows, and a few panels of 32 outputs (see `WeightFile`)
Writes  `[panel][row][32]` sums. Each is one chain of multiply-adds in order of column, whatever its tile
Why     a tile's sums stay in registers while the panel streams past once, so extra rows are nearly free
"""

from dataclasses import dataclass
from functools import partial

from tvm import tirx

from specc.codegen.plan.layout import PANEL
from specc.codegen.tvm.builder import (
    LANES,
    Expr,
    Function,
    Pointer,
    bits_as,
    ceil_div,
    div,
    equal,
    lanes_below,
    like,
    select,
    splat,
)
from specc.codegen.tvm.isa import Isa
from specc.codegen.tvm.kernel import Library
from specc.codegen.tvm.kernels.dots import neon
from specc.codegen.tvm.maths import floats, multiply_add, widened
from specc.ir.types import ITEM_BYTES

LINE = 64
PREFETCH_DISTANCE = 8192

# TVM cannot spell bfloat vectors, so these take and give words.
_BF16_SHIMS = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
declare <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(<16 x float>, <16 x float>)
define linkonce_odr <16 x float> @specc_dot(<16 x float> %sum, <16 x i32> %a, <16 x i32> %b) alwaysinline {
  %left = bitcast <16 x i32> %a to <32 x bfloat>
  %right = bitcast <16 x i32> %b to <32 x bfloat>
  %next = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
      <16 x float> %sum, <32 x bfloat> %left, <32 x bfloat> %right)
  ret <16 x float> %next
}
define linkonce_odr <16 x i32> @specc_narrow(<16 x float> %low, <16 x float> %high) alwaysinline {
  %halves = call <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(<16 x float> %high, <16 x float> %low)
  %words = bitcast <32 x bfloat> %halves to <16 x i32>
  ret <16 x i32> %words
}
"""
_NEON_BF16_SHIMS = f"""
define linkonce_odr <16 x i32> @specc_narrow(<16 x float> %low, <16 x float> %high) alwaysinline {{
  %all = shufflevector <16 x float> %low, <16 x float> %high,
      <32 x i32> <{", ".join(f"i32 {lane}" for lane in range(32))}>
  %halves = fptrunc <32 x float> %all to <32 x bfloat>
  %words = bitcast <32 x bfloat> %halves to <16 x i32>
  ret <16 x i32> %words
}}
"""


def fetch_distance(streams: Expr) -> Expr:
    """In bytes. Several streams did best with a short one, on Zen 3."""
    return select(streams > 1, 1024, PREFETCH_DISTANCE)


def clear(f: Function, sums: Pointer, rows: Expr) -> None:
    with f.loop(0, rows * PANEL, LANES) as at:
        sums.set_vector(at, splat(0.0))


@dataclass(frozen=True)
class Panels:
    """Packed activations are `[tile][block][row][16 words]`; a word is a float or two bfloat16."""

    library: Library
    dtype: str

    @property
    def _isa(self) -> Isa:
        return self.library.isa

    @property
    def _uses_dot(self) -> bool:
        return self.dtype == "bfloat16" and self._isa.has_bf16_dot

    @property
    def block_columns(self) -> int:
        return 2 * LANES if self._uses_dot else LANES

    @property
    def _block_bytes(self) -> int:
        return self.block_columns * PANEL * ITEM_BYTES[self.dtype]

    @property
    def _wide_rows(self) -> int:
        """The most rows that can take a whole panel at once. Taller tiles take it in two halves."""
        return self._isa.accumulators // 2

    @property
    def _tile_rows(self) -> int:
        return self._wide_rows if self._wide_rows >= 8 else self._isa.accumulators

    def row_bytes(self, blocks: int) -> int:
        return blocks * LINE

    def panel_bytes(self, pitch: int) -> int:
        return PANEL * pitch * ITEM_BYTES[self.dtype]

    def packer(self) -> str:
        """(x, pitch, width, rows, packed, first row, end row, blocks)"""
        return self.library.routine("pack_pairs" if self._uses_dot else "pack_floats", 8, self._pack)

    def multiplier(self) -> str:
        """(packed, rows, blocks, panel, bytes to the next panel, panels, sums)"""
        return self.library.routine(f"panel_{self.dtype}", 7, self._multiply)

    def _pack(self, f: Function, *parameters: Expr) -> None:
        x, pitch, width, rows, packed, first_row, end_row, blocks = parameters
        source, words = f.pointer(x, "float32"), f.pointer(packed, "int32")
        tiles = f.let(ceil_div(rows, self._tile_rows))
        with f.loop(first_row, end_row) as row:
            tile = f.let(div(row * tiles + tiles - 1, rows))
            first, end = (f.let(div((tile + i) * rows, tiles)) for i in (0, 1))
            with f.loop(0, blocks) as block:
                columns = [block * self.block_columns + i for i in range(0, self.block_columns, LANES)]
                parts = [
                    select(lanes_below(at, width), source.vector(row * pitch + at), 0.0) for at in columns
                ]
                line = (
                    self._shim(f, "int32x16", "specc_narrow", *parts)
                    if self._uses_dot
                    else bits_as(parts[0], "int32")
                )
                words.set_vector((first * blocks + block * (end - first) + row - first) * LANES, line)

    def _multiply(self, f: Function, *parameters: Expr) -> None:
        packed, rows, blocks, panel, gap, streams, sums = parameters
        clear(f, f.pointer(sums, "float32"), streams * rows)
        tiles, most_halves = f.let(ceil_div(rows, self._tile_rows)), 1 + (self._tile_rows > self._wide_rows)
        halves = f.let(select(rows > self._wide_rows, most_halves, 1))
        # Panels take turns a block at a time, and fetch just ahead. So does a lone sweep over one panel.
        # Several sweeps fetch the next panel between them, a share each.
        turn, sweeps = f.let(select(streams > 1, 1, blocks)), f.let(select(streams > 1, 1, tiles * halves))
        stride = f.let(ceil_div(self._block_bytes, sweeps))
        ahead = f.let(select(equal(sweeps, 1), fetch_distance(streams), blocks * self._block_bytes))
        share = f.let(select(equal(sweeps, 1), 0, stride * blocks))
        sweep = self._sweep_by_element if self._isa.has_neon else self._sweep

        def take_turns(tile_rows: int, count: int) -> None:
            write = partial(sweep, tile_rows, 2 // count)
            name = self.library.routine(f"tile_{self.dtype}_{tile_rows}_{count}", 7, write)
            with f.loop(0, blocks, turn) as block, f.loop(0, streams) as stream, f.loop(0, count) as half:
                x, start = (
                    packed + (first * blocks + block * tile_rows) * LINE,
                    panel + stream * gap + block * self._block_bytes,
                )
                out, fetch = (
                    sums + (stream * rows + first) * PANEL * 4,
                    start + ahead + (tile * count + half) * share,
                )
                f.call(name, x, start, half, turn, out, fetch, stride)

        with f.loop(0, tiles) as tile:
            first, end = (f.let(div((tile + i) * rows, tiles)) for i in (0, 1))
            for count, height in ((1, self._wide_rows), (2, self._tile_rows))[:most_halves]:
                for tile_rows in range(1, height + 1):
                    with f.when(tirx.all(equal(end - first, tile_rows), equal(halves, count))):
                        take_turns(tile_rows, count)

    def _sweep(self, rows: int, vectors: int, f: Function, *parameters: Expr) -> None:
        packed, panel, half, blocks, out, fetch, stride = parameters
        in_pairs = self.dtype == "bfloat16"
        x = f.pointer(packed, "uint32" if self._uses_dot else "float32")
        weights = f.pointer(panel, "uint32" if in_pairs else self.dtype) + half * LANES
        steps = self.block_columns // (2 if in_pairs else 1)  # rows of the panel in a block
        lines = self._block_bytes // LINE // steps
        result = f.pointer(out, "float32") + half * LANES
        sums = [
            [f.cell(result.vector(row * PANEL + i * LANES)) for i in range(vectors)] for row in range(rows)
        ]
        with f.loop(0, blocks) as block:
            fetched = f.let(fetch + block * stride)
            for step in range(steps):
                for line in range(lines):
                    f.prefetch(fetched + (step * lines + line) * LINE)
                at = (block * steps + step) * PANEL
                for word, columns in self._operands(weights + at, vectors, step):
                    for row in range(rows):
                        value = f.let(splat(x[(block * rows + row) * LANES + word]))
                        for total, column in zip(sums[row], columns, strict=True):
                            total.set(self._accumulated(f, total.peek(), value, column))
        for row in range(rows):
            for vector, total in enumerate(sums[row]):
                result.set_vector(row * PANEL + vector * LANES, total.peek())

    def _sweep_by_element(self, rows: int, vectors: int, f: Function, *parameters: Expr) -> None:
        """For NEON, a register at a time."""
        packed, panel, half, blocks, out, fetch, stride = parameters
        x, instruction = f.pointer(packed, "int32"), "bfdot" if self._uses_dot else "fmla"
        weights = f.pointer(panel, "uint32" if self.dtype == "bfloat16" else self.dtype) + half * LANES
        lanes, word_bytes = range(0, vectors * LANES, neon.WORDS), self._block_bytes // LANES
        result = f.pointer(out, "float32") + half * LANES
        cells = {
            (row, lane): f.cell(result.vector(row * PANEL + lane, neon.WORDS))
            for row in range(rows)
            for lane in lanes
        }
        with f.loop(0, blocks) as block:
            fetched, sums = f.let(fetch + block * stride), {key: cell.get() for key, cell in cells.items()}
            activations = [x + (block * rows + row) * LANES for row in range(rows)]
            for first in range(0, LANES, neon.WORDS):
                words = range(first, first + neon.WORDS)
                for line in range(words.start * word_bytes, words.stop * word_bytes, LINE):
                    f.prefetch(fetched + line)
                operand = partial(self._register, weights, block)
                sums = neon.add_products(f, instruction, sums, activations, words, operand)
            for key, cell in cells.items():
                cell.set(sums[key])
        for (row, lane), cell in cells.items():
            result.set_vector(row * PANEL + lane, cell.peek())

    def _register(self, weights: Pointer, block: Expr, word: int, lane: int) -> Expr:
        """Of the weights that meet a word of x."""
        words = 2 if self.dtype == "bfloat16" and not self._uses_dot else 1  # that a row of the panel meets
        stored = weights.vector((block * (LANES // words) + word // words) * PANEL + lane, neon.WORDS)
        if words == 2:
            return stored & like(stored, 0xFFFF0000) if word % 2 else stored << like(stored, 16)
        return stored if self._uses_dot else widened(stored)

    def _operands(self, weights: Pointer, vectors: int, step: int) -> list[tuple[int, list[Expr]]]:
        """For one row of the panel: each word of x that it meets, and the vectors that multiply it."""
        if self.dtype != "bfloat16":
            return [(step, [floats(weights, i * LANES) for i in range(vectors)])]
        pairs = [weights.vector(i * LANES) for i in range(vectors)]
        if self._uses_dot:
            return [(step, pairs)]
        even = [bits_as(pair << like(pair, 16), "float32") for pair in pairs]
        odd = [bits_as(pair & like(pair, 0xFFFF0000), "float32") for pair in pairs]
        return [(2 * step, even), (2 * step + 1, odd)]

    def _accumulated(self, f: Function, total: Expr, value: Expr, column: Expr) -> Expr:
        if self._uses_dot:
            return self._shim(f, "float32x16", "specc_dot", total, value, column)
        return multiply_add(self._isa, value, column, total)

    def _shim(self, f: Function, dtype: str, name: str, *operands: Expr) -> Expr:
        f.link(_NEON_BF16_SHIMS if self._isa.has_neon else _BF16_SHIMS)
        return tirx.call_pure_extern(dtype, name, *operands)
