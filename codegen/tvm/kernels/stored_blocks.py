"""Reads the codes and fields of any scheme from a panel, as `packing` lays them out."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from tvm import tirx

from specc.codegen.tvm.builder import (
    Expr,
    Function,
    Pointer,
    bits_as,
    cast,
    ceil_div,
    div,
    equal,
    index,
    larger,
    like,
    mod,
    select,
)
from specc.codegen.tvm.kernel import Matrix
from specc.codegen.tvm.maths import widened
from specc.codegen.weights import packing
from specc.codegen.weights.packing import BLOCK, LINE, PANEL, in_each_byte
from specc.ir.schemes import LEAST_STEP, STEP_SHIFT, Field, Scheme, scheme_of

E4M3_UNIT = 256.0  # between its exponent's bias and that of float16
_WORD_TYPES = {1: "uint8", 2: "uint16", 4: "int32"}

Load = Callable[[Pointer], Expr]  # a vector with a lane for each of some rows, given where the first row's is


class Factors(NamedTuple):
    scale: Expr
    zero: Expr | None  # if it is a field
    offset: Expr | None


class StoredPanel:
    def __init__(self, f: Function, scheme: Scheme, address: Expr, blocks: Expr) -> None:
        self._f, self.scheme, self._heads = f, scheme, {}
        for number, word in enumerate(packing.field_words(scheme)):
            if not word.is_in_block:
                self._heads[number] = f.pointer(address, _WORD_TYPES[word.size])
                runs = ceil_div(blocks * BLOCK, word.field.span) if word.field.span else index(1)
                address = f.let(address + ceil_div(runs * PANEL * word.size, LINE) * LINE)
        self.first_block = address

    def _block(self, block: Expr, skipped: int, dtype: str) -> Pointer:
        return self._f.pointer(self.first_block + block * packing.block_bytes(self.scheme) + skipped, dtype)

    def codes(self, block: Expr, four: int, load: Load) -> Expr:
        """Words whose bytes are the codes of columns `4 * four` and on."""
        words, parts = self._block(block, 0, "int32"), []
        for low, bits in packing.planes(self.scheme):
            word, shift = divmod(four * bits, 8)
            stored = load(words + (low + word) * PANEL)
            moved = (
                stored >> like(stored, shift - low) if shift > low else stored << like(stored, low - shift)
            )
            parts.append(moved & like(moved, in_each_byte((1 << bits) - 1 << low)))
        return self._f.let(reduce(or_, parts))

    def floats(self, block: Expr, column: Expr, load: Load) -> Expr:
        """The levels of float codes, over `E4M3_UNIT`."""
        return self._f.let(_e4m3(load(self._block(block, 0, "int8") + column * PANEL)))

    def factors(self, block: Expr, column: int, load: Load) -> Factors:
        f, scheme, skipped, numbers = self._f, self.scheme, packing.code_bytes(self.scheme), {}
        for number, word in enumerate(packing.field_words(scheme)):
            span = word.field.span
            if word.is_in_block:
                start = self._block(block, skipped, _WORD_TYPES[word.size]) + column // span * PANEL
                skipped += word.bytes_for(BLOCK)
            else:
                start = self._heads[number] + (div(block * BLOCK + column, span) * PANEL if span else 0)
            bits = f.let(cast(load(start), "int32"))
            for place, shift in word.shifts.items():
                numbers[place] = f.let(_number(scheme.fields[place], bits >> like(bits, shift)))
        values = [numbers[place] for place in sorted(numbers)]
        scale = _product(scheme.scales, values)
        return Factors(
            f.let(scale * like(scale, 2.0**-scheme.shift)),
            values[len(scheme.scales)] if isinstance(scheme.zero, Field) else None,
            f.let(_product(scheme.offsets, values[-len(scheme.offsets) :])) if scheme.offsets else None,
        )


def _number(field: Field, bits: Expr) -> Expr:
    """From the low bits of each lane."""
    if field.bits < 32:
        bits = bits & like(bits, (1 << field.bits) - 1)
    match field.kind:
        case "f32":
            return bits_as(bits, "float32")
        case "f16":
            return cast(bits_as(cast(bits, "uint16"), "float16"), "float32")
        case "bf16":
            return widened(cast(bits, "uint16"))
        case "e4m3":
            return (value := _e4m3(cast(bits, "int8"))) * like(value, E4M3_UNIT)
        case "e8m0":
            return bits_as(larger(bits << like(bits, 23), 1 << 22), "float32")
        case "e5m5":
            return bits_as((bits << like(bits, STEP_SHIFT)) + like(bits, LEAST_STEP), "float32")
        case "s8":
            return cast(cast(bits, "int8"), "float32")
    return (value := cast(bits, "float32")) * like(value, field.unit)


def _e4m3(codes: Expr) -> Expr:
    """By way of float16, whose subnormal numbers convert at full speed."""
    wide = cast(codes, "int16")
    return cast(bits_as((wide << like(wide, 7)) & like(wide, ~0x4000), "float16"), "float32")


def _product(fields: Sequence[Field], values: Sequence[Expr]) -> Expr:
    product = values[0]
    for field, value in zip(fields[1:], values[1:], strict=False):
        product = product / value if field.divides else product * value
    return product


def chosen_from(f: Function, table: Sequence[int], codes: Expr) -> Expr:
    """A lookup for any machine: one choice for each entry."""
    found = like(codes, table[0])
    for code, entry in enumerate(table[1:], 1):
        found = f.let(select(equal(codes, code), like(codes, entry), found))
    return found


def read_row(f: Function, out: Pointer, table: Matrix, entry: Expr) -> None:
    """Exactly the values of the definition, four columns at a time."""
    scheme, pitch, lane = scheme_of(table.shape.dtype), table.shape.pitch, f.let(mod(entry, PANEL))
    address = f.let((table.data + div(entry, PANEL) * packing.panel_bytes(pitch, scheme)).address())
    panel, shifts = StoredPanel(f, scheme, address, index(pitch // BLOCK)), tirx.Ramp(0, 8, 4)

    def one(start: Pointer) -> Expr:
        return tirx.Broadcast(cast(start[lane], start.dtype), 4)

    def in_four_columns(start: Pointer) -> Expr:
        return tirx.BufferLoad(start.buffer, [tirx.Ramp(start.offset + lane, index(PANEL), 4)])

    with f.loop(0, pitch // BLOCK) as block:
        halves = [panel.factors(block, column, one) for column in (0, 16)]
        for four in range(BLOCK // 4):
            scale, zero, offset = halves[four // 4]
            if scheme.is_float:
                levels = panel.floats(block, 4 * four, in_four_columns) * like(scale, E4M3_UNIT)
            else:
                codes = f.let((panel.codes(block, four, one) >> shifts) & like(shifts, 255))
                levels = cast(chosen_from(f, scheme.table, codes) if scheme.table else codes, "float32")
            values = (levels - (like(scale, scheme.constant_zero) if zero is None else zero)) * scale
            out.set_vector(block * BLOCK + 4 * four, values if offset is None else values + offset)
