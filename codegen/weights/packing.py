"""How a quantized matrix lies in `weights.bin` for a CPU.

It is a run of panels, each of 32 rows. A panel has a block for every 32 columns: `[word][row]` of codes, and
then `[run][row]` of the fields whose numbers for a block fill whole cache lines. The other fields come before
the first block.

Codes are cut into planes of 8, 4, 2 or 1 bits. A plane's word has four columns in the low bits of its bytes,
the next four above them, and so on. Float codes are `[column][row]`.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from specc.ir.schemes import Field, Quantized, Scheme

PANEL = BLOCK = 32
LINE = 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class FieldWord:
    """Small fields with the same span share one."""

    field: Field  # any of them, for the span
    shifts: dict[int, int]  # by the field's place in the scheme
    bits: int

    @property
    def size(self) -> int:
        return -(-self.bits // 8)

    @property
    def is_in_block(self) -> bool:
        return 0 < self.field.span <= BLOCK and self.bytes_for(BLOCK) % LINE == 0

    def bytes_for(self, width: int) -> int:
        return self.field.count(width) * PANEL * self.size


@functools.cache
def field_words(scheme: Scheme) -> tuple[FieldWord, ...]:
    words: list[FieldWord] = []
    for place, field in reversed(list(enumerate(scheme.fields))):
        fits = (x for x in words if x.field.span == field.span and x.bits + field.bits <= 16)
        word = next(fits, FieldWord(field, {}, 0))
        words = [each for each in words if each is not word]
        words.append(FieldWord(field, word.shifts | {place: word.bits}, word.bits + field.bits))
    return tuple(words)


def planes(scheme: Scheme) -> list[tuple[int, int]]:
    """The lowest bit of a code that each holds, and how many. A block has that many words of it."""
    sizes = [size for size in (8, 4, 2, 1) if scheme.bits & size]
    return [(sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def code_bytes(scheme: Scheme) -> int:
    return PANEL * BLOCK * scheme.bits // 8


def block_bytes(scheme: Scheme) -> int:
    return code_bytes(scheme) + sum(each.bytes_for(BLOCK) for each in field_words(scheme) if each.is_in_block)


def panel_bytes(width: int, scheme: Scheme) -> int:
    return sum(_head_sizes(width, scheme)) + -(-width // BLOCK) * block_bytes(scheme)


def _head_sizes(width: int, scheme: Scheme) -> list[int]:
    sizes = (x.bytes_for(width + -width % BLOCK) for x in field_words(scheme) if not x.is_in_block)
    return [size + -size % LINE for size in sizes]


def packed(rows: Quantized) -> Tensor:
    """The bytes of whole panels."""
    scheme, (count, width) = rows.scheme, rows.codes.shape
    panels, blocks = count // PANEL, -(-width // BLOCK)
    codes = _padded(rows.codes, blocks * BLOCK).contiguous()
    head, body = [], [_code_bytes(codes.view(panels, PANEL, blocks, BLOCK), scheme)]
    for word in field_words(scheme):
        bits = functools.reduce(
            torch.bitwise_or,
            (scheme.fields[i].bits_of(rows.numbers[i]) << at for i, at in word.shifts.items()),
        )
        bits = _padded(bits, word.field.count(blocks * BLOCK)).to(_INTEGERS[word.size])
        stored = bits.unflatten(0, (panels, PANEL)).mT.contiguous().flatten(1).view(torch.uint8)
        if word.is_in_block:
            body.append(stored.view(panels, blocks, -1))
        else:
            head.append(_padded(stored, stored.shape[1] + -stored.shape[1] % LINE))
    joined = torch.cat(body, 2).flatten(1)
    return torch.cat([*head, joined], 1) if head else joined


def unpacked(stored: Tensor, rows: int, width: int, scheme: Scheme) -> Quantized:
    """The matrix that the bytes start with."""
    panels, blocks, size = -(-rows // PANEL), -(-width // BLOCK), panel_bytes(width, scheme)
    sizes = [*_head_sizes(width, scheme), blocks * block_bytes(scheme)]
    *head, body = stored[: panels * size].view(panels, size).split(sizes, 1)
    body, used, numbers = body.unflatten(1, (blocks, -1)), code_bytes(scheme), dict[int, Tensor]()
    codes = _codes(body[..., :used], scheme).view(panels * PANEL, -1)[:rows, :width]
    for word in field_words(scheme):
        part = body[..., used : (used := used + word.bytes_for(BLOCK))] if word.is_in_block else head.pop(0)
        bits = part.view(_INTEGERS[word.size]).reshape(panels, -1, PANEL).mT.flatten(0, 1).int()
        for place, shift in word.shifts.items():
            numbers[place] = scheme.fields[place].bits_of(bits[:rows, : word.field.count(width)] >> shift)
    return Quantized(scheme, codes, [numbers[place] for place in sorted(numbers)])


def _padded(matrix: Tensor, width: int) -> Tensor:
    return matrix if matrix.shape[1] == width else functional.pad(matrix, (0, width - matrix.shape[1]))


def in_each_byte(value: int) -> int:
    """As an int32."""
    return int.from_bytes(bytes([value] * 4), signed=True)


def _code_bytes(codes: Tensor, scheme: Scheme) -> Tensor:
    """From `[panel, row, block, column]` to `[panel, block, byte]`."""
    if scheme.is_float:
        return codes.permute(0, 2, 3, 1).flatten(2)
    fours, words = codes.view(torch.int32).permute(0, 2, 3, 1).contiguous(), []
    for low, bits in planes(scheme):
        plane = fours if bits == scheme.bits else fours >> low & in_each_byte((1 << bits) - 1)
        first, *others = plane.unflatten(2, (bits, -1)).unbind(3)
        for i, each in enumerate(others, 1):
            first = first.add(each, alpha=1 << i * bits)
        words.append(first)
    return (torch.cat(words, 2) if words[1:] else words[0]).flatten(2).view(torch.uint8)


def _codes(stored: Tensor, scheme: Scheme) -> Tensor:
    """The inverse of `_code_bytes`."""
    if scheme.is_float:
        return stored.unflatten(2, (BLOCK, PANEL)).permute(0, 3, 1, 2).contiguous()
    words, parts = stored.view(torch.int32).unflatten(2, (-1, PANEL)), []
    for low, bits in planes(scheme):
        shifts = torch.arange(0, 8, bits, dtype=torch.int32)[:, None]
        plane = (words[:, :, low : low + bits, None] >> shifts).bitwise_and_(in_each_byte((1 << bits) - 1))
        parts.append((plane << low if low else plane).flatten(2, 3))
    return functools.reduce(torch.bitwise_or, parts).permute(0, 3, 1, 2).contiguous().view(torch.uint8)
