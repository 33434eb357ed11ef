"""How a quantized matrix lies in `weights.bin` for a GPU: in the order that tensor cores take it.

A slab of 16 rows has its codes, in blocks of 64 columns, and then the records of its fields.

In a block, lane `4 * g + t` of a warp holds rows `g` and `g + 8`, and of every 16 columns the four from
`4 * t`, which is how Triton lays out an operand that was packed. Each code gets a cell of 4 or 8 bits. Two
neighbours lie at the same place in the two halves of a word, so one mask widens both. The cells' bits are
stored in planes, so none is wasted.

A record has the numbers that some columns need. Its words have row `g` in one half and `g + 8` in the other.
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from specc.ir.schemes import E2M1, Quantized, Scheme

SLAB, BLOCK, LANES, HALF = 16, 64, 32, 16


@dataclass(frozen=True)
class CodeCells:
    bits: int
    kind: str  # of their levels: "integer", "table" or "float"

    @property
    def cell(self) -> int:
        return 4 if self.bits <= 4 else 8

    @property
    def planes(self) -> list[tuple[int, int]]:
        """The bits that each has of a code, and how many bits come before them."""
        return [(size, self.bits // (2 * size) * 2 * size) for size in (8, 4, 2, 1) if self.bits & size]

    @property
    def flipped(self) -> int:
        """A byte is stored as signed, which lets a mask put its top bit in an exponent."""
        return 0x80 if (self.bits, self.kind) == (8, "integer") else 0


def codes_of(scheme: Scheme) -> CodeCells:
    if scheme.is_float or (scheme.table, scheme.bits) == (E2M1, 4):
        return CodeCells(scheme.bits, "float")
    return CodeCells(min(scheme.bits, 4), "table") if scheme.table else CodeCells(scheme.bits, "integer")


def group_size(scheme: Scheme) -> int:
    """The columns of a block over which no field changes."""
    return math.gcd(BLOCK, *(each.span for each in scheme.fields))


@dataclass(frozen=True)
class BitRange:
    """Up to 16 bits of a number, and where they are in a row's record."""

    half: int
    place: int
    bits: int


@dataclass(frozen=True)
class Records:
    """One for each `period` columns, or for a whole row if that is 0. They are `[record][g][half]`."""

    period: int
    count: int
    start: int  # in words from the slab's
    halves: int
    pieces: dict[int, list[list[BitRange]]]  # for each field by its number, each run's, low bits first

    @property
    def end(self) -> int:
        return self.start + self.count * SLAB // 2 * self.halves


@functools.cache
def records_of(scheme: Scheme, width: int) -> list[Records]:
    """Fields whose runs divide a block share its record. The others share one with those of their span."""
    periods = [BLOCK if each.span and BLOCK % each.span == 0 else each.span for each in scheme.fields]
    found, start = list[Records](), -(-width // BLOCK) * LANES * codes_of(scheme).bits
    for period in dict.fromkeys(periods):
        used, pieces = list[int](), dict[int, list[list[BitRange]]]()
        for number, field in sorted(enumerate(scheme.fields), key=lambda each: -each[1].bits):
            if periods[number] == period:
                sizes = [min(field.bits, HALF)] * -(-field.bits // HALF)
                pieces[number] = [[_fitted(used, x) for x in sizes] for _ in range(field.count(period))]
        found.append(Records(period, -(-width // period) if period else 1, start, len(used), pieces))
        start = found[-1].end
    return found


def _fitted(used: list[int], bits: int) -> BitRange:
    half = next((i for i, each in enumerate(used) if each + bits <= HALF), len(used))
    used += [0] * (half == len(used))
    used[half] += bits
    return BitRange(half, used[half] - bits, bits)


def slab_bytes(width: int, scheme: Scheme) -> int:
    return 4 * records_of(scheme, width)[-1].end


def stored_bytes(rows: int, width: int, scheme: Scheme) -> int:
    return -(-rows // SLAB) * slab_bytes(width, scheme)


def packed(rows: Quantized) -> Tensor:
    """The bytes of whole slabs."""
    (count, width), codes = rows.codes.shape, codes_of(rows.scheme)
    cells = functional.pad(rows.codes, (0, -width % BLOCK)) ^ codes.flipped
    cells = cells.view(count // SLAB, *_CELL_SIZES).permute(_cell_axes(codes)).flatten(4)
    planes = [
        _packed_bits(_reordered(cells >> before & (1 << size) - 1, *_plane_order(codes, size)), size)
        for size, before in codes.planes
    ]
    records = [_packed_records(rows, each) for each in records_of(rows.scheme, width)]
    return torch.cat([torch.cat(planes, 2).flatten(1), *records], 1)


def unpacked(stored: Tensor, rows: int, width: int, scheme: Scheme) -> Quantized:
    """The matrix that the bytes start with."""
    codes, records = codes_of(scheme), records_of(scheme, width)
    slabs = stored[: stored_bytes(rows, width, scheme)].view(-1, slab_bytes(width, scheme))
    blocks = slabs[:, : 4 * records[0].start].unflatten(1, (-1, 4 * LANES * codes.bits))
    cells = torch.tensor(codes.flipped, dtype=torch.uint8)
    for size, before in codes.planes:
        plane = _unpacked_bits(blocks[..., 4 * LANES * before :][..., : 4 * LANES * size], size)
        cells = cells ^ _restored(plane, *_plane_order(codes, size)).flatten(2) << before
    cells = _restored(cells.flatten(), (len(slabs), *_CELL_SIZES), _cell_axes(codes))
    numbers = {field: runs for each in records for field, runs in _unpacked_records(slabs, each).items()}
    return Quantized(
        scheme,
        cells.reshape(len(slabs) * SLAB, -1)[:rows, :width],
        [numbers[i][:rows, : field.count(width)] for i, field in enumerate(scheme.fields)],
    )


# From [slab, h, g, block, q, t, r, e], for row 8h + g and column 16q + 4t + 2r + e of a block.
_CELL_SIZES = 2, 8, -1, 4, 4, 2, 2


def _cell_axes(codes: CodeCells) -> tuple[int, ...]:
    """A table turns half a word of cells into a word of bytes, so its cells are in the order of bytes."""
    is_nibbles = codes.cell == 4 and codes.kind != "table"
    return 0, 3, 2, 5, 4, *((7, 6) if is_nibbles else (6, 7)), 1


def _plane_order(codes: CodeCells, size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A plane's word has a share of several words of cells, side by side in each cell.

    A lane loads at most 4 words at once, so the 8 words of whole bytes are two runs: the even and the odd.
    """
    runs = -(-size // 4)
    return (LANES, size // runs, runs, codes.cell // size, 32 // codes.cell), (2, 0, 1, 4, 3)


def _reordered(values: Tensor, sizes: tuple[int, ...], axes: tuple[int, ...]) -> Tensor:
    """Within each block."""
    return values.reshape(*values.shape[:2], *sizes).permute(0, 1, *(2 + each for each in axes)).flatten(2)


def _restored(values: Tensor, sizes: tuple[int, ...], axes: tuple[int, ...]) -> Tensor:
    """Undoes the permutation that made the last dimension."""
    lead = values.dim() - 1
    unflattened = values.unflatten(-1, [sizes[each] for each in axes])
    return unflattened.permute(*range(lead), *(lead + axes.index(each) for each in range(len(axes))))


def _packed_bits(values: Tensor, size: int) -> Tensor:
    return functools.reduce(
        torch.bitwise_or, (values[..., i :: 8 // size] << i * size for i in range(8 // size))
    )


def _unpacked_bits(stored: Tensor, size: int) -> Tensor:
    return torch.stack([stored >> place & (1 << size) - 1 for place in range(0, 8, size)], -1).flatten(-2)


def _packed_records(rows: Quantized, records: Records) -> Tensor:
    halves = rows.codes.new_zeros(len(rows.codes), records.count, records.halves, dtype=torch.int32)
    for number, runs in records.pieces.items():
        bits = rows.scheme.fields[number].bits_of(rows.numbers[number])
        # The last run repeats past the row's end, since a zero there might divide.
        bits = torch.cat([bits, *[bits[:, -1:]] * (records.count * len(runs) - bits.shape[1])], 1)
        for run, pieces in enumerate(runs):
            for i, piece in enumerate(pieces):
                halves[..., piece.half] |= (bits[:, run :: len(runs)] >> HALF * i & 0xFFFF) << piece.place
    words = halves.short().unflatten(0, (-1, 2, SLAB // 2)).permute(0, 3, 2, 4, 1)
    return words.flatten(1).contiguous().view(torch.uint8)


def _unpacked_records(slabs: Tensor, records: Records) -> dict[int, Tensor]:
    words = slabs[:, 4 * records.start : 4 * records.end].contiguous().view(torch.int16).int()
    halves = words.unflatten(1, (records.count, SLAB // 2, -1, 2)).permute(0, 4, 2, 1, 3).flatten(0, 2)

    def number(pieces: list[BitRange]) -> Tensor:
        parts = (halves[..., x.half] >> x.place & (1 << x.bits) - 1 for x in pieces)
        return functools.reduce(torch.bitwise_or, (part << HALF * i for i, part in enumerate(parts)))

    return {field: torch.stack([*map(number, runs)], 2).flatten(1) for field, runs in records.pieces.items()}
