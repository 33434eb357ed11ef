"""Dot products of whole numbers with AVX2 and AVX-512."""

from collections.abc import Sequence

from tvm import tirx

from specc.codegen.tvm.builder import LANES, Expr, Function, bits_as, dtype_of, larger, like
from specc.codegen.tvm.kernels.dots.portable import FloatDot, IntegerDot
from specc.codegen.tvm.maths import across_lanes

_LARGEST_SHORT = 32767
# By the words in a register.
_PAIRS = {8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_BYTE_PAIRS = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_LOOKUP = {8: "avx2.pshuf.b", 16: "avx512.pshuf.b.512"}
_VNNI = """
declare <16 x i32> @llvm.x86.avx512.vpdpbusd.512(<16 x i32>, <16 x i32>, <16 x i32>)
define linkonce_odr <16 x i32> @specc_quads(<16 x i32> %sum, <16 x i32> %codes, <16 x i32> %x) alwaysinline {
  %next = call <16 x i32> @llvm.x86.avx512.vpdpbusd.512(<16 x i32> %sum, <16 x i32> %codes, <16 x i32> %x)
  ret <16 x i32> %next
}
"""
_KEEP = """
define linkonce_odr <{0} x i32> @specc_keep(<{0} x i32> %sum) alwaysinline {{
  %same = call <{0} x i32> asm sideeffect "", "=v,0"(<{0} x i32> %sum)
  ret <{0} x i32> %same
}}
"""


def _kept(f: Function, total: Expr) -> Expr:
    """Left to itself, LLVM reorders the work until the sums no longer fit in registers."""
    f.link(_KEEP.format(dtype_of(total).partition("x")[2]))
    return f.let(tirx.call_pure_extern(dtype_of(total), "specc_keep", total))


class X86FloatDot(FloatDot):
    def add(self, f: Function, total: Expr | None, operand: Expr, x: Expr) -> Expr:
        return bits_as(_kept(f, bits_as(super().add(f, total, operand, x), "int32")), "float32")


class X86Dot(IntegerDot):
    def looked_up(self, f: Function, table: list[int], codes: Expr) -> Expr:
        entries = [tirx.const(each, "uint8") for each in (table + [0] * 16)[:16] * (self.lanes // 4)]
        return self._call(_LOOKUP, "int8", "int8", tirx.Shuffle(entries, list(range(len(entries)))), codes)

    def add(self, f: Function, total: Expr | None, operand: Expr, x: Expr) -> Expr:
        return _kept(f, super().add(f, total, operand, x))

    def pairs(self, left: Expr, right: Expr) -> Expr:
        return self._call(_PAIRS, "int32", "int16", left, right)

    def _call(self, names: dict[int, str], result: str, taken: str, *operands: Expr) -> Expr:
        name, seen = f"llvm.x86.{names[self.lanes]}", (self.seen_as(each, taken) for each in operands)
        return tirx.call_llvm_pure_intrin(self.register_of(result), name, *seen)


class VnniDot(X86Dot):
    activations = "int8"

    def add(self, f: Function, total: Expr | None, operand: Expr, x: Expr) -> Expr:
        f.link(_VNNI)
        total = like(operand, 0) if total is None else total
        return _kept(f, tirx.call_pure_extern("int32x16", "specc_quads", total, operand, x))


class ShortDot(X86Dot):
    """Two sums of 16 bits in each lane, which takes half the instructions.

    A sum may wrap on its way, but must fit at the end of its chain. Where the levels are too large for that
    to be certain, the activations get a step that makes it so.
    """

    activations = "int8"

    @property
    def name(self) -> str:
        return "_".join([super().name, *(f"{terms}x{level}" for terms, level in self._overflows)])

    @property
    def centre(self) -> int:
        return (self._top + 1) // 2 if self.has_offset and self._top > 16 else super().centre

    @property
    def chain(self) -> int:
        return super().chain if self._reach <= 16 else LANES

    @property
    def _top(self) -> int:
        return max(self.scheme.table, default=(1 << self.scheme.bits) - 1) + self.bias

    @property
    def _reach(self) -> int:
        return max(self.centre, self._top - self.centre)

    @property
    def _overflows(self) -> list[tuple[int, int]]:
        """Terms, and their largest level. An instruction saturates on two, which are not yet centred."""
        sums = (2, self._top), (self.chain // 2, self._reach)
        return [(terms, level) for terms, level in sums if terms * level * 127 > _LARGEST_SHORT]

    def step(self, f: Function, sizes: Sequence[Expr]) -> Expr:
        step = super().step(f, sizes)
        for terms, level in self._overflows:
            most = across_lanes(f, larger(*(_by_half_lane(f, each, terms) for each in sizes)), larger)
            room = _LARGEST_SHORT // level - terms / 2 - 0.25  # each term may round up by a half
            step = larger(step, most * like(most, 1 / room))
        return step

    def start(self, f: Function, wholes: Expr) -> Expr:
        sums = f.let(_by_half_lane(f, wholes, LANES // 2) * like(wholes, -self.centre))
        low, high = (tirx.Shuffle([sums], [lane]) for lane in (0, 2))
        return (low & 0xFFFF) | (high << 16)

    def add(self, f: Function, total: Expr | None, operand: Expr, x: Expr) -> Expr:
        # Unsigned, since LLVM takes it that a signed sum does not wrap.
        products = bits_as(self._call(_BYTE_PAIRS, "int16", "int8", operand, x), "uint16")
        total = products if total is None else self.seen_as(total, "uint16") + products
        return _kept(f, self.seen_as(total, "int32"))

    def finish(self, total: Expr) -> Expr:
        return self.pairs(total, like(total, 0x00010001))


def _by_half_lane(f: Function, columns: Expr, terms: int) -> Expr:
    """For each of 16 columns, the sum of the 2 or 8 whose products are added in the same 16 bits."""
    for distance in (1, 4, 8)[: terms.bit_length() - 1]:
        columns = f.let(columns)
        columns = columns + tirx.Shuffle([columns], [lane ^ distance for lane in range(LANES)])
    return f.let(columns)
