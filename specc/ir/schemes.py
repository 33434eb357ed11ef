"""One form for quantized matrices: value = scale * (level of the code - zero) + offset.

The scale and the offset are products of fields, each of which has a number for every run of columns. A
`Scheme` says what the fields are. Its name is a weight's dtype, and all that a kernel needs to know.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

WHOLE_ROW = 0
# Twice the values of E2M1, so a scheme that has them has a `shift` of 1.
E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
STEP_SHIFT, LEAST_STEP = 18, (127 - 24) << 23  # e5m5 as the bits of a float32, from 2**-24


def _viewed(integer: torch.dtype, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda bits: bits.to(integer).view(dtype).float()


# The bits of each kind of number, and its value from them.
_NUMBERS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    **{f"u{bits}": (bits, Tensor.float) for bits in range(1, 9)},
    "s8": (8, _viewed(torch.uint8, torch.int8)),
    "quarters": (6, lambda bits: bits * 0.25),
    "fours": (6, lambda bits: bits * 4.0),
    "e5m5": (10, lambda bits: ((bits << STEP_SHIFT) + LEAST_STEP).view(torch.float32)),
    "e4m3": (8, _viewed(torch.uint8, torch.float8_e4m3fn)),
    "e8m0": (8, lambda bits: (bits << 23).clamp(min=1 << 22).view(torch.float32)),
    "f16": (16, _viewed(torch.int16, torch.float16)),
    "bf16": (16, _viewed(torch.int16, torch.bfloat16)),
    "f32": (32, _viewed(torch.int32, torch.float32)),
}


@dataclass(frozen=True)
class Field:
    """A number for each `span` columns of a row, a multiple of 16. The last run may be short."""

    kind: str
    span: int
    divides: bool = False

    @property
    def bits(self) -> int:
        return _NUMBERS[self.kind][0]

    @property
    def unit(self) -> float:
        """Of a kind that counts."""
        return self.values(torch.tensor(1)).item()

    def count(self, width: int) -> int:
        return -(-width // self.span) if self.span else 1

    def bits_of(self, numbers: Tensor) -> Tensor:
        """As int32. `numbers` has the field's own float type, or is its bits in any integer type."""
        if numbers.is_floating_point():
            numbers = numbers.view({8: torch.uint8, 16: torch.int16, 32: torch.int32}[self.bits])
        return numbers.int() if self.bits == 32 else numbers.int() & (1 << self.bits) - 1

    def values(self, numbers: Tensor) -> Tensor:
        return _NUMBERS[self.kind][1](self.bits_of(numbers))

    def __str__(self) -> str:
        return f"{'over' * self.divides}{self.kind}x{self.span}"


@dataclass(frozen=True)
class Scheme:
    """A code has 1 to 8 `bits`. Its level is itself, its entry in a `table`, or the E4M3 float it spells.

    A table has up to 16 signed bytes. Products are taken from the left, in float32, and the scale's is then
    divided by `2**shift`.
    """

    bits: int
    scales: tuple[Field, ...]
    zero: int | Field = 0
    offsets: tuple[Field, ...] = ()
    table: tuple[int, ...] = ()
    is_float: bool = False
    shift: int = 0

    @property
    def fields(self) -> tuple[Field, ...]:
        return (*self.scales, *([self.zero] if isinstance(self.zero, Field) else []), *self.offsets)

    @property
    def constant_zero(self) -> int:
        return 0 if isinstance(self.zero, Field) else self.zero

    @property
    def bits_a_weight(self) -> float:
        return self.bits + sum(each.bits / each.span for each in self.fields if each.span)

    @property
    def name(self) -> str:
        """An identifier, from which `scheme_of` gives the scheme again."""
        if known := next((name for name, each in OWN_SCHEMES.items() if each == self), None):
            return known
        parts = [f"{'f' if self.is_float else 'q'}{self.bits}", *(f"s{each}" for each in self.scales)]
        parts += [f"z{self.zero}"] * bool(self.zero) + [f"o{each}" for each in self.offsets]
        parts += ["t" + bytes(each & 255 for each in self.table).hex()] * bool(self.table)
        return "_".join(parts + [f"h{self.shift}"] * bool(self.shift))


# Those that specc quantizes to.
OWN_SCHEMES = {
    "int4": Scheme(4, (Field("e5m5", 32),), Field("quarters", 32)),
    "int8": Scheme(8, (Field("e5m5", 32),), Field("fours", 32)),
    "fp8": Scheme(8, (Field("f32", WHOLE_ROW),), is_float=True),
}


def is_quantized(dtype: str) -> bool:
    return dtype in OWN_SCHEMES or re.match(r"[qf]\d_", dtype) is not None


@functools.cache
def scheme_of(dtype: str) -> Scheme:
    if dtype in OWN_SCHEMES:
        return OWN_SCHEMES[dtype]
    code, *parts = dtype.split("_")
    scales, zeros, offsets, tables, shifts = ([x[1:] for x in parts if x[0] == role] for role in "szoth")
    zero = zeros[0] if zeros else "0"
    return Scheme(
        bits=int(code[1:]),
        scales=tuple(map(_field, scales)),
        zero=int(zero) if zero.isdigit() else _field(zero),
        offsets=tuple(map(_field, offsets)),
        table=tuple((byte ^ 128) - 128 for each in tables for byte in bytes.fromhex(each)),
        is_float=code[0] == "f",
        shift=int(shifts[0]) if shifts else 0,
    )


def _field(text: str) -> Field:
    kind, _, span = text.rpartition("x")
    return Field(kind.removeprefix("over"), int(span), kind.startswith("over"))


@dataclass(frozen=True, eq=False)
class Quantized:
    """Some rows: a byte for each code, and `[row, run]` numbers for each of the scheme's `fields`."""

    scheme: Scheme
    codes: Tensor
    numbers: Sequence[Tensor]

    def values(self) -> Tensor:
        """The definition of the form, in float32."""
        scheme, width = self.scheme, self.codes.shape[1]
        # Factors are multiplied for each 16 columns, and only then meet the codes.
        groups = -(-width // 16)
        factors = [
            field.values(each).repeat_interleave(field.span // 16 or groups, 1)[:, :groups, None]
            for field, each in zip(scheme.fields, self.numbers, strict=True)
        ]
        codes = torch.nn.functional.pad(self.codes, (0, -width % 16)) if width % 16 else self.codes
        values = self._levels(codes).unflatten(1, (groups, 16))
        if scheme.zero:
            values -= factors[len(scheme.scales)] if isinstance(scheme.zero, Field) else scheme.zero
        values *= _product(scheme.scales, factors) * 2.0**-scheme.shift
        if scheme.offsets:
            values += _product(scheme.offsets, factors[-len(scheme.offsets) :])
        return values.flatten(1)[:, :width]

    def _levels(self, codes: Tensor) -> Tensor:
        if not (self.scheme.table or self.scheme.is_float):
            return codes.float()
        pairs = codes.flatten().clone().view(torch.uint16).int()  # the copy is aligned
        return _level_pairs(self.scheme.table).index_select(0, pairs).view(torch.float32).view(codes.shape)


@functools.cache
def _level_pairs(table: tuple[int, ...]) -> Tensor:
    """The levels of any two codes as one word, which is several times faster. With no table, E4M3's."""
    levels = torch.tensor([*table, *[0] * (256 - len(table))], dtype=torch.float32)
    if not table:
        levels = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    return torch.cartesian_prod(levels, levels).flip(1).view(torch.int64).flatten()


def _product(fields: Sequence[Field], factors: Sequence[Tensor]) -> Tensor:
    product = factors[0]
    for field, factor in zip(fields[1:], factors[1:], strict=False):
        product = product / factor if field.divides else product * factor
    return product


@dataclass(frozen=True, eq=False)
class Prequantized:
    """The `Encoding` of a matrix that its publisher quantized. `read` gives a range of its rows.

    With a `column_order`, stored column `j` is the model's column `column_order[j]`.
    """

    scheme: Scheme
    shape: tuple[int, int]
    read: Callable[[int, int], Quantized]
    column_order: Tensor | None = None
    dtype = torch.float32

    def decode(self, start: int, stop: int) -> Tensor:
        values = self.read(start, stop).values()
        return values if self.column_order is None else values[:, self.column_order.argsort()]
