"""The lines that read a quantized matrix, generated from its scheme."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from specc.codegen.triton.source import KernelSource, TritonMatrix
from specc.codegen.weights.fragments import (
    BLOCK,
    LANES,
    SLAB,
    BitRange,
    codes_of,
    group_size,
    records_of,
    slab_bytes,
)
from specc.ir.schemes import Field, scheme_of


@dataclass(frozen=True)
class Group:
    """Columns from `column` over which no field changes. `levels` names their `[row, column]` tile."""

    column: int
    size: int
    levels: str


class QuantizedRows:
    """Of the slabs at the pointers `slabs`: all their rows, or only the two at `g`.

    It reads `depth` columns from `start`, which is a multiple of that.
    """

    def __init__(
        self, matrix: TritonMatrix, slabs: str, start: str, depth: int, g: str | None = None
    ) -> None:
        self.scheme = scheme = scheme_of(matrix.shape.dtype)
        self._width, self._start, self._depth, self._let = matrix.width, start, depth, matrix.source.let
        self._slabs, (self._first, self._rows) = slabs, (g, 1) if g else ("0", 8)
        self._codes, self._records = codes_of(scheme), records_of(scheme, matrix.width)
        # A code's lowest bit lies at `place` in a mantissa, which leaves room for the zero's fraction.
        unit = _unit(scheme.zero)
        self._place = min(max(-round(math.log2(unit or 1)), 0), max(7 - self._codes.bits, 0))
        self._bias = 0 if self._codes.kind != "integer" else -128 if scheme.bits == 8 else 128 >> self._place
        self._s, self.group_size = matrix.source, group_size(scheme)
        self.has_zero_left = bool(scheme.zero) and not self._subtracts_exactly()

    def groups(self, first: int) -> Iterator[Group]:
        """Of the block at that column. The levels are less the zero, unless `has_zero_left`."""
        size = self.group_size
        parts = divided(self._s, self._pairs(self._cells(first)), "quantized.in_two", BLOCK // size)
        for column, pairs in zip(range(first, first + BLOCK, size), parts, strict=True):
            yield Group(column, size, self._let(f"quantized.as_tile({self._centred(pairs, column)})"))

    def product(self, numbers: Sequence[int], column: int) -> str:
        """Of those fields, as `[row, 1]`. The first of the scales or of the offsets never divides."""
        fields, product = self.scheme.fields, ""
        firsts = 0, len(fields) - len(self.scheme.offsets)
        for number in numbers:
            bits = " | ".join(
                f"quantized.by_row({word}, {piece.place}, {piece.bits}) << {16 * i}".removesuffix(" << 0")
                for i, (word, piece) in enumerate(self._pieces(number, column))
            )
            value = self._let(f"quantized.number({bits}, {fields[number].kind!r})")
            if fields[number].divides and number not in firsts:
                product = self._let(f"tl.div_rn({product or 1.0}, {value})")
            else:
                product = self._let(f"{product} * {value}") if product else value
        return product

    def scale(self, column: int) -> str:
        product = self.product(range(len(self.scheme.scales)), column)
        return self._let(f"{product} * {2.0**-self.scheme.shift}") if self.scheme.shift else product

    def offset(self, column: int) -> str:
        count = len(self.scheme.fields)
        return self.product(range(count - len(self.scheme.offsets), count), column)

    def zero(self, column: int) -> str:
        is_field = isinstance(self.scheme.zero, Field)
        return self.product([len(self.scheme.scales)], column) if is_field else f"{self.scheme.zero}.0"

    def _run(self, column: int, period: int) -> str:
        """Which run of `period` columns has that one. Past the row's end, the last."""
        if not period:
            return "0"
        if period % self._depth == 0:
            return self._let(f"{self._start} // {period}")
        if self._depth % period == 0:
            run = f"{self._let(f'{self._start} // {period}')} + {column // period}"
        else:
            run = f"({self._start} + {column}) // {period}"
        width = self._width
        return self._let(f"tl.minimum({run}, {(width - 1) // period})" if width % self._depth else run)

    def _cells(self, column: int) -> str:
        """With one plane, a cell's higher bits are those of other codes."""
        codes, cells = self._codes, ""
        block = self._let(f"{self._slabs} + {self._run(column, BLOCK)} * {LANES * codes.bits}")
        for size, before in codes.planes:
            words = min(size, 4)
            starts = (f"({LANES * x} + {self._first} * {4 * words})" for x in range(before, before + size, 4))
            runs = [f"quantized.plane({block} + {each}, {self._rows}, {words})" for each in starts]
            part = f"tl.interleave({', '.join(runs)})" if len(runs) > 1 else runs[0]
            if size < codes.cell:
                part = f"quantized.shifted({part}, {codes.cell // size}, {size}, {-before})"
            if cells:  # the bits from `before` on are replaced
                low = _repeated((1 << before) - 1, codes.cell)
                part = f"quantized.merged({cells}, {part}, {low:#x})"
            cells = self._let(part)
        return cells

    def _pairs(self, cells: str) -> str:
        """Words of two levels, each plus the bias."""
        codes = self._codes
        if codes.kind == "float":
            return self._let(f"quantized.from_floats({cells}, {codes.bits})")
        if codes.kind == "table":
            entries = bytes(each & 255 for each in self.scheme.table).ljust(16, b"\0")
            table = ", ".join(hex(int.from_bytes(entries[i : i + 4], "little")) for i in range(0, 16, 4))
            cells = f"quantized.looked_up({cells}, {codes.bits}, {table})"
        if self._bias <= 0:
            return self._let(f"quantized.from_bytes({cells})")
        words = f"quantized.shifted({cells}, {16 // codes.cell}, {codes.cell}, {-self._place})"
        mask = _repeated((1 << codes.bits) - 1 << self._place, 16)
        return self._let(f"quantized.masked({words}, {mask:#x}, {_pair(self._bias)})")

    def _centred(self, pairs: str, column: int) -> str:
        zero = 0 if self.has_zero_left else self.scheme.zero
        if isinstance(zero, int):
            term = -self._bias - zero
            return f"quantized.fma({pairs}, {_pair(1)}, {_pair(term)})" if term else pairs
        ((word, piece),), unit = self._pieces(len(self.scheme.scales), column), _unit(zero)
        mask = _repeated((1 << piece.bits) - 1, 16)
        if 128 * unit == self._bias:
            terms = f"quantized.masked({word} >> {piece.place}, {mask:#x}, {_pair(-self._bias)})"
        else:
            terms = f"quantized.masked({word} >> {piece.place}, {mask:#x}, {_pair(128)})"
            terms = f"quantized.fma({terms}, {_pair(-unit)}, {_pair(128 * unit - self._bias)})"
        return f"quantized.plus_by_row({pairs}, {self._let(terms)})"

    def _subtracts_exactly(self) -> bool:
        """Whether bfloat16 holds every level less every zero, and what is added to get there."""
        zero, unit = self.scheme.zero, _unit(self.scheme.zero)
        if self._codes.kind != "integer" or not unit:
            return False
        zeros = torch.arange(1 << zero.bits) * unit if isinstance(zero, Field) else torch.tensor([zero * 1.0])
        levels = torch.arange(1 << self.scheme.bits)[:, None] - zeros
        values = torch.cat([levels.flatten(), self._bias + zeros, torch.tensor([128 * unit - self._bias])])
        return torch.equal(values.bfloat16().float(), values)

    def _pieces(self, number: int, column: int) -> list[tuple[str, BitRange]]:
        """Of a field's number for that column, each with the `[slab, g]` words that hold it."""
        records = next(each for each in self._records if number in each.pieces)
        runs, halves = records.pieces[number], records.halves
        pieces = runs[column % BLOCK * len(runs) // BLOCK]
        run = self._run(column, records.period)
        record = self._let(f"{self._slabs} + ({records.start} + ({run} * 8 + {self._first}) * {halves})")
        words = self._let(f"{record}[:, None] + tl.arange(0, {self._rows})[None, :] * {halves}")
        if halves % 2:
            return [(self._let(f"tl.load({words} + {each.half})"), each) for each in pieces]
        two = (
            f"tl.split(tl.load({words}[:, :, None] + {x.half // 2 * 2} + tl.arange(0, 2)))" for x in pieces
        )
        return [(f"{self._let(both)}[{each.half % 2}]", each) for both, each in zip(two, pieces, strict=True)]


def write_row(out: TritonMatrix, table: TritonMatrix, entry: str, first: str, count: int) -> None:
    """Stores `count` blocks of a table's row from block `first`, with the bits of `Quantized.values`."""
    s = out.source
    s.write(f"""
        blocks = {first} + tl.arange(0, {count})
        start = tl.minimum(blocks, {(table.width - 1) // BLOCK}) * {BLOCK}
        slabs = {table} + tl.full([{count}], {slab_words(table)}, tl.int64) * ({entry} // {SLAB})
        halves = tl.arange(0, {2 * count})[:, None]
    """)
    rows = QuantizedRows(table, "slabs", "start", BLOCK, f"{entry} % 8")
    for group in rows.groups(0):
        values = f"{group.levels}.to(tl.float32)"
        if rows.has_zero_left:
            values = f"({values} - {rows.zero(group.column)})"
        values += f" * {rows.scale(group.column)}"
        if rows.scheme.offsets:
            values += f" + {rows.offset(group.column)}"
        s.write(f"columns = ({first} + halves // 2) * {BLOCK} + {group.column} + tl.arange(0, {group.size})")
        out.store("row", values, mask=f"(columns < {table.width}) & (halves % 2 == {entry} // 8 % 2)")


def divided(s: KernelSource, whole: str, halving: str, count: int) -> list[str]:
    parts = [whole]
    while len(parts) < count:
        parts = [f"{s.let(f'{halving}({each})')}[{i}]" for each in parts for i in (0, 1)]
    return parts


def slab_words(matrix: TritonMatrix) -> int:
    return slab_bytes(matrix.width, scheme_of(matrix.shape.dtype)) // 4


def _unit(zero: int | Field) -> float:
    """Of a zero that is a count of something and fits a mantissa. Otherwise 0."""
    if isinstance(zero, int):
        return 1.0
    return zero.unit if zero.bits <= 7 else 0.0


def _repeated(bits: int, cell: int) -> int:
    return sum(bits << place for place in range(0, 32, cell))


def _pair(value: float) -> str:
    bits = int(torch.tensor(value, dtype=torch.bfloat16).view(torch.uint16))
    return f"quantized.word({_repeated(bits, 16):#x})"
