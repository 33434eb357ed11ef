"""Dot products with ARM's NEON.

A register holds four words of a row's activations, and an instruction names the one that all lanes meet.
The instructions are inline assembly, which LLVM keeps in order. Left to itself, it spills the sums.
"""

from collections.abc import Sequence

from tvm import tirx

from specc.codegen.tvm.builder import Expr, Function, Pointer, bits_as, cast, dtype_of, like
from specc.codegen.tvm.kernels.dots.portable import Dot, FloatDot, IntegerDot, Operand, Sums

WORDS = 4  # in a register
# $0 is the sum, $2 the weights, and $3 the activations, of which `word` counts.
_INSTRUCTIONS = {
    "fmla": "fmla $0.4s, $2.4s, $3.s[{word}]",
    "bfdot": "bfdot $0.4s, $2.8h, $3.2h[{word}]",
    "sdot": "sdot $0.4s, $2.16b, $3.4b[{word}]",
    "smlal": "smlal $0.4s, $2.4h, $3.h[{low}]; smlal2 $0.4s, $2.8h, $3.h[{high}]",
    "smmla": "smmla $0.4s, $3.16b, $2.16b",
}
_SHIM = """
define linkonce_odr <4 x i32> @{name}(<4 x i32> %sum, <4 x i32> %weights, <4 x i32> %x) alwaysinline {{
  %next = call <4 x i32> asm sideeffect "{text}", "=w,0,w,{x}"(
      <4 x i32> %sum, <4 x i32> %weights, <4 x i32> %x)
  ret <4 x i32> %next
}}
"""


def _added(f: Function, instruction: str, total: Expr, weights: Expr, x: Expr, word: int = 0) -> Expr:
    name = f"specc_{instruction}_{word}"
    text = _INSTRUCTIONS[instruction].format(word=word, low=2 * word, high=2 * word + 1)
    # Only the first 16 registers can have their halfwords named.
    f.link(_SHIM.format(name=name, text=text, x="x" if instruction == "smlal" else "w"))
    words = (bits_as(each, "int32") for each in (total, weights, x))
    return f.let(tirx.reinterpret(dtype_of(total), tirx.call_pure_extern("int32x4", name, *words)))


def zeros(dtype: str) -> Expr:
    return tirx.Broadcast(tirx.const(0, dtype), WORDS)


def add_products(
    f: Function, instruction: str, sums: Sums, rows: Sequence[Pointer], words: range, operand: Operand
) -> Sums:
    """Beside the sums, it needs a register for each row and one for the weights."""
    sums, lanes = dict(sums), sorted({lane for _, lane in sums})
    for first in words[::WORDS]:
        activations = [row.vector(first, WORDS) for row in rows]
        for word in range(WORDS):
            for lane in lanes:
                weights = f.let(operand(first + word, lane))
                for i, x in enumerate(activations):
                    sums[i, lane] = _added(f, instruction, sums[i, lane], weights, x, word)
    return sums


class _ByElement(Dot):
    instruction: str

    @property
    def registers_for_sums(self) -> int:
        return 16

    @property
    def tile_rows(self) -> int:
        return 4

    @property
    def lone_tile_rows(self) -> int:
        """Float codes are unpacked for all the outputs at once."""
        return 4 if self.is_whole else 2

    def chain_sums(
        self,
        f: Function,
        rows: list[Pointer],
        starts: list[Expr],
        words: range,
        lanes: range,
        operand: Operand,
    ) -> Sums:
        zero = zeros("int32" if self.is_whole else "float32")
        sums = {(i, lane): starts[i] if self.centre else zero for lane in lanes for i in range(len(rows))}
        return add_products(f, self.instruction, sums, rows, words, operand)


class NeonFloatDot(_ByElement, FloatDot):
    instruction = "fmla"


class NeonDot(_ByElement, IntegerDot):
    """Signed levels, and four products in each lane."""

    instruction, activations = "sdot", "int8"

    @property
    def column_order(self) -> tuple[int, ...]:
        return (0, 1, 2, 3)

    @property
    def bias(self) -> int:
        return -128 if self.scheme.bits == 8 and not self.scheme.table else 0

    def operands(self, f: Function, codes: Expr) -> list[Expr]:
        levels = self.seen_as(codes, "int8")
        if self.scheme.table:
            entries = [tirx.const(each, "int8") for each in (*self.scheme.table, *[0] * 16)[:16]]
            table = tirx.Shuffle(entries, list(range(16)))
            levels = tirx.call_llvm_pure_intrin("int8x16", "llvm.aarch64.neon.tbl1", table, levels)
        return [f.let(self.seen_as(levels ^ like(levels, self.bias), "int32"))]


class WideningDot(NeonDot):
    """Without the dot product. An operand is one column's four levels in 16 bits, and then the next one's."""

    instruction, activations = "smlal", "int16"

    def operands(self, f: Function, codes: Expr) -> list[Expr]:
        levels = self.seen_as(super().operands(f, codes)[0], "int8")
        by_column = f.let(
            tirx.Shuffle([levels], [4 * lane + column for column in range(4) for lane in range(4)])
        )
        halves = (tirx.Shuffle([by_column], list(range(first, first + 8))) for first in (0, 8))
        return [f.let(self.seen_as(cast(each, "int16"), "int32")) for each in halves]


class MatrixDot(NeonDot):
    """With i8mm: eight columns of two rows and two outputs at once. The sums are exact, so they are `sdot`'s.

    Two operands in scratch are interleaved: the first has both words of two outputs, and the second of the
    other two. A lone tile has too few rows to pay for that.
    """

    @property
    def for_lone_tile(self) -> Dot:
        return NeonDot(self.isa, self.scheme)

    def for_scratch(self, operand: Operand, word: int, lane: int) -> Expr:
        both, first = [operand(word & ~1, lane), operand(word | 1, lane)], word % 2 * 2
        return tirx.Shuffle(both, [first, first + WORDS, first + 1, first + 1 + WORDS])

    def chain_sums(
        self,
        f: Function,
        rows: list[Pointer],
        starts: list[Expr],
        words: range,
        lanes: range,
        operand: Operand,
    ) -> Sums:
        pairs = [(i, min(i + 1, len(rows) - 1)) for i in range(0, len(rows), 2)]  # an odd row is taken twice
        squares = {
            (pair, lane, half): _halves([starts[i] for i in pair], 0) if self.centre else zeros("int32")
            for pair in pairs
            for lane in lanes
            for half in (0, 1)
        }
        for first in words[::WORDS]:
            loaded = [row.vector(first, WORDS) for row in rows]
            for step in (0, 1):
                activations = {pair: f.let(_halves([loaded[i] for i in pair], step)) for pair in pairs}
                for lane in lanes:
                    for half in (0, 1):
                        weights = operand(first + 2 * step + half, lane)
                        for pair, x in activations.items():
                            squares[pair, lane, half] = _added(
                                f, "smmla", squares[pair, lane, half], weights, x
                            )
        return {
            (i, lane): _halves([squares[pairs[i // 2], lane, half] for half in (0, 1)], i % 2)
            for lane in lanes
            for i in range(len(rows))
        }


def _halves(vectors: list[Expr], half: int) -> Expr:
    """The low or the high half of each of two vectors."""
    return tirx.Shuffle(vectors, [start + 2 * half + i for start in (0, WORDS) for i in (0, 1)])
