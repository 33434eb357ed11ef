"""Sums of products of whole numbers, on vectors as wide as a register. All of them are exact.

A lane is one output. It holds a word of codes, and meets the same word of activations as every other lane.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from tvm import tirx

from specc.codegen.tvm.builder import Expr, Function, bits_as, cast
from specc.codegen.tvm.isa import Isa

_PREFIXES = {8: "llvm.x86.avx2.{}", 16: "llvm.x86.avx512.{}.512"}
_PAIRS = {8: "pmadd.wd", 16: "pmaddw.d"}
_BYTE_PAIRS = {8: "pmadd.ub.sw", 16: "pmaddubs.w"}
_VNNI = """
declare <16 x i32> @llvm.x86.avx512.vpdpbusd.512(<16 x i32>, <16 x i32>, <16 x i32>)
define linkonce_odr <16 x i32> @specc_quads(<16 x i32> %sum, <16 x i32> %codes, <16 x i32> %x) alwaysinline {
  %next = call <16 x i32> @llvm.x86.avx512.vpdpbusd.512(<16 x i32> %sum, <16 x i32> %codes, <16 x i32> %x)
  ret <16 x i32> %next
}
"""


def constant(value: int | float, dtype: str, lanes: int) -> Expr:
    return tirx.Broadcast(tirx.const(value, dtype), lanes)


@dataclass(frozen=True)
class IntegerDot:
    isa: Isa
    dtype: str

    @property
    def lanes(self) -> int:
        return self.isa.register_words

    @property
    def activations(self) -> str:
        """Without VNNI, products of two whole bytes overflow in pairs, and 16 bits then cost no more."""
        takes_bytes = self.isa.has_vnni or (self.dtype == "int4" and self.lanes in _PREFIXES)
        return "int8" if takes_bytes else "int16"

    @property
    def column_order(self) -> tuple[int, ...]:
        """Of every four activations."""
        return (0, 1, 2, 3) if self.activations == "int8" else (0, 2, 1, 3)

    def operands(self, f: Function, word: Expr) -> list[Expr]:
        """From a stored word, a vector for each word of activations that it meets."""
        parts = [word]
        if self.dtype == "int4":
            parts = self._split(f, word, 4, 0x0F0F0F0F)
        if self.activations == "int16":
            parts = [each for part in parts for each in self._split(f, part, 8, 0x00FF00FF)]
        return parts

    def totals(self, f: Function, dots: Sequence[tuple[Sequence[Expr], Sequence[Expr]]]) -> list[Expr]:
        """For each list of codes and its activations."""
        if not self.isa.has_vnni:
            return [self._total(list(zip(*each, strict=True))) for each in dots]
        f.link(_VNNI)
        totals = [constant(0, "int32", self.lanes) for _ in dots]
        for word in range(len(dots[0][0])):
            for i, (codes, xs) in enumerate(dots):
                totals[i] = f.let(
                    tirx.call_pure_extern("int32x16", "specc_quads", totals[i], codes[word], xs[word])
                )
        return totals

    def _total(self, pairs: Sequence[tuple[Expr, Expr]]) -> Expr:
        if self.activations == "int16":
            return reduce(add, (self._pairs(code, x) for code, x in pairs))
        # A group's 16 products in each half of a lane stay under 16 * 15 * 127, and so within 16 bits.
        name, as_bytes = _PREFIXES[self.lanes].format(_BYTE_PAIRS[self.lanes]), f"int8x{4 * self.lanes}"
        halves = (
            tirx.call_llvm_pure_intrin(
                f"int16x{2 * self.lanes}", name, *(tirx.reinterpret(as_bytes, each) for each in pair)
            )
            for pair in pairs
        )
        return self._pairs(reduce(add, halves), constant(0x00010001, "int32", self.lanes))

    def _split(self, f: Function, word: Expr, shift: int, mask: int) -> list[Expr]:
        shifted = bits_as(bits_as(word, "uint32") >> constant(shift, "uint32", self.lanes), "int32")
        return [f.let(each & constant(mask, "int32", self.lanes)) for each in (word, shifted)]

    def _pairs(self, left: Expr, right: Expr) -> Expr:
        """Multiplies 16-bit halves, and adds each lane's two."""
        halves = [tirx.reinterpret(f"int16x{2 * self.lanes}", each) for each in (left, right)]
        if self.lanes in _PREFIXES:
            name = _PREFIXES[self.lanes].format(_PAIRS[self.lanes])
            return tirx.call_llvm_pure_intrin(f"int32x{self.lanes}", name, *halves)
        products = cast(halves[0], "int32") * cast(halves[1], "int32")
        even, odd = (tirx.Shuffle([products], list(range(first, 2 * self.lanes, 2))) for first in (0, 1))
        return even + odd
