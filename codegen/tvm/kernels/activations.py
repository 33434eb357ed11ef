"""Packs the activations of a quantized matmul, as `[chunk][row][block]` of words.

For whole-number codes, a block's 32 values are rounded to whole numbers too. After them come their step, each
group's sum if the weights have offsets, and each chain's start if the levels have a centre.
"""

from dataclasses import dataclass

from tvm import tirx

from specc.codegen.plan.layout import round_up
from specc.codegen.tvm.builder import (
    LANES,
    Expr,
    Function,
    Pointer,
    bits_as,
    cast,
    lanes_below,
    larger,
    like,
    mod,
    select,
    splat,
)
from specc.codegen.tvm.kernels.dots import Dot, IntegerDot
from specc.codegen.tvm.maths import intrinsic, is_finite, lane_sum, rounded
from specc.codegen.weights.packing import BLOCK, LINE

_CHUNK_WORDS = 64  # of a row. The weights that they meet, unpacked, take a quarter of L1


@dataclass(frozen=True)
class Activations:
    dot: Dot

    @property
    def name(self) -> str:
        return f"{self.dot.name}_{self.dot.groups * self.dot.has_offset}"

    @property
    def step_at(self) -> int:
        return self.dot.words

    def sum_at(self, group: int) -> int:
        return self.step_at + self.dot.is_whole + group * self.dot.has_offset

    def start_at(self, column: int) -> int:
        return self.sum_at(self.dot.groups) + column // self.dot.chain * bool(self.dot.centre)

    @property
    def _block_words(self) -> int:
        return self.start_at(BLOCK)

    @property
    def chunk(self) -> int:
        """In blocks."""
        return _CHUNK_WORDS // self.dot.words

    @property
    def row_words(self) -> int:
        """In a chunk."""
        return self.chunk * self._block_words

    def row_bytes(self, blocks: int) -> int:
        return round_up(4 * round_up(blocks, self.chunk) * self._block_words, LINE)

    def place(self, rows: Expr, row: Expr, first: Expr, block: Expr) -> Expr:
        """Of a block of the chunk that begins at `first`."""
        return (first * rows + row * self.chunk + block - first) * self._block_words

    def pack(self, f: Function, *parameters: Expr) -> None:
        x, pitch, width, rows, packed, first_row, end_row, blocks = parameters
        source, words = f.pointer(x, "float32"), f.pointer(packed, "int32")
        with f.loop(first_row, end_row) as row, f.loop(0, blocks) as block:
            columns = [block * BLOCK + i for i in range(0, BLOCK, LANES)]
            halves = [
                f.let(select(lanes_below(at, width), source.vector(row * pitch + at), 0.0)) for at in columns
            ]
            out = words + f.let(self.place(rows, row, block - mod(block, self.chunk), block))
            if isinstance(self.dot, IntegerDot):
                self._round(f, self.dot, halves, out)
            else:
                for i, each in enumerate(halves):
                    out.set_vector(i * LANES, bits_as(each, "int32"))

    def _round(self, f: Function, dot: IntegerDot, halves: list[Expr], out: Pointer) -> None:
        step = f.let(larger(dot.step(f, [f.let(intrinsic("fabs", each)) for each in halves]), 1e-30))
        scale, half = f.let(splat(like(step, 1.0) / step)), dot.words // 2
        floats, wholes = zip(*(rounded(f, each * scale) for each in halves), strict=True)
        for i, whole in enumerate(wholes):
            ordered = tirx.Shuffle(
                [whole], [at + each for at in range(0, LANES, 4) for each in dot.column_order]
            )
            out.set_vector(i * half, tirx.reinterpret(f"int32x{half}", cast(ordered, dot.activations)))
        total = lane_sum(f, floats[0] + floats[1])
        # A NaN among the values reaches the result through the step.
        out[self.step_at] = bits_as(select(is_finite(total), step, total), "int32")
        if dot.has_offset:
            for group, each in enumerate([total] if dot.groups == 1 else (lane_sum(f, x) for x in floats)):
                out[self.sum_at(group)] = bits_as(each * step, "int32")
        if dot.centre:
            for i, each in enumerate([wholes[0] + wholes[1]] if dot.chain == BLOCK else wholes):
                out[self.start_at(i * dot.chain)] = dot.start(f, each)
