"""Widening codes to bfloat16, as `codegen/weights/fragments.py` lays them out. Every level is exact.

A mask puts a pair of codes in the mantissas of two floats, and arithmetic then takes both at once. Words are
`[slab, g, t, word]`. Joins, splits and permutations only name the places that the values already have, so no
lane passes one to another.
"""

import triton
import triton.language as tl

from specc.ir import schemes

_STEP_SHIFT, _LEAST_STEP = tl.constexpr(schemes.STEP_SHIFT), tl.constexpr(schemes.LEAST_STEP)
# Two bfloat16s each.
_ONES, _SIGNS, _128, _MINUS_128 = map(tl.constexpr, (0x3F803F80, 0x80008000, 0x43004300, 0xC300C300))


@triton.jit
def word(BITS: tl.constexpr) -> tl.tensor:
    return tl.full([], BITS, tl.uint32)


@triton.jit
def masked(words: tl.tensor, MASK: tl.constexpr, base: tl.tensor) -> tl.tensor:
    """`words & MASK | base`, which the assembler would make two instructions."""
    operands = words, word(MASK), base
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.uint32, True, 1
    )


@triton.jit
def merged(low: tl.tensor, high: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """`low & MASK | high & ~MASK`."""
    operands = low, high, word(MASK)
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xE4;", "=r,r,r,r", operands, tl.uint32, True, 1
    )


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", (a, b, c), tl.uint32, True, 1
    )


@triton.jit
def _permuted(low: tl.tensor, high: tl.tensor, choices: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", (low, high, choices), tl.uint32, True, 1
    )


@triton.jit
def _halves(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", (words,), (tl.bfloat16, tl.bfloat16), True, 1
    )


@triton.jit
def _twice(half: tl.tensor) -> tl.tensor:
    """In both halves of a word. The instruction that reads it does this for nothing."""
    return tl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", (half,), tl.uint32, True, 1)


@triton.jit
def plane(starts: tl.tensor, ROWS: tl.constexpr, WORDS: tl.constexpr) -> tl.tensor:
    """For so many values of `g`."""
    words = tl.load(starts[:, None] + tl.arange(0, ROWS * 4 * WORDS)[None, :], eviction_policy="evict_first")
    return tl.reshape(words, (starts.shape[0], ROWS, 4, WORDS))


@triton.jit
def shifted(words: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr, FIRST: tl.constexpr) -> tl.tensor:
    """Each word `COUNT` times, shifted right by `FIRST` bits and then by `STEP` more each time."""
    if COUNT > 1:
        even = shifted(words, COUNT // 2, 2 * STEP, FIRST)
        words = tl.interleave(even, shifted(words, COUNT // 2, 2 * STEP, FIRST + STEP))
    elif FIRST > 0:
        words = words >> FIRST
    elif FIRST < 0:
        words = words << -FIRST
    return words


@triton.jit
def looked_up(
    cells: tl.tensor, BITS: tl.constexpr, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """A byte for each cell. The table is those four words, and a permutation chooses among two."""
    choices = shifted(cells & ((1 << min(BITS, 3)) - 1) * 0x11111111, 2, 16, 0)
    entries = _permuted(word(A), word(B), choices)
    if BITS == 4:
        sides = shifted(masked(cells >> 1, 0x44444444, word(0x32103210)), 2, 16, 0)
        entries = _permuted(entries, _permuted(word(C), word(D), choices), sides)
    return entries


@triton.jit
def from_bytes(cells: tl.tensor) -> tl.tensor:
    """Signed. A mantissa holds only 7 bits, and the eighth makes -128 or -256 to add to them."""
    words = shifted(cells, 2, 8, 0)
    return fma(
        masked(words, 0x007F007F, word(_128)), word(_ONES), masked(words, 0x00800080, word(_MINUS_128))
    )


@triton.jit
def from_floats(cells: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """E4M3, or twice E2M1. The factor is the gap between their exponents and bfloat16's."""
    PLACE: tl.constexpr = 4 if BITS == 8 else 6
    signs = shifted(cells, 16 // BITS, BITS, BITS - 16) & word(_SIGNS)
    tiny = masked(shifted(cells, 16 // BITS, BITS, -PLACE), ((1 << BITS - 1) - 1 << PLACE) * 0x10001, signs)
    return fma(tiny, word(0x7B807B80 if BITS == 8 else 0x7F007F00), word(_SIGNS))


@triton.jit
def in_two(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first half of each lane's words, and the second."""
    words = tl.reshape(words, (words.shape[0], words.shape[1], 4, 2, words.shape[3] // 2))
    return tl.split(tl.permute(words, (0, 1, 2, 4, 3)))


@triton.jit
def columns_in_two(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def plus_by_row(pairs: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """`terms` is `[slab, g]`, with a row in each half."""
    low, high = _halves(terms)
    rows = tl.reshape(pairs, (pairs.shape[0], pairs.shape[1], 4, pairs.shape[3] // 2, 2))
    sums = fma(rows, word(_ONES), tl.join(_twice(low), _twice(high))[:, :, None, None, :])
    return tl.reshape(sums, pairs.shape)


@triton.jit
def as_tile(pairs: tl.tensor) -> tl.tensor:
    """`[row, column]`."""
    low, high = _halves(pairs)
    values = tl.reshape(tl.join(low, high), (pairs.shape[0], pairs.shape[1], 4, pairs.shape[3] // 4, 2, 2, 2))
    values = tl.permute(values, (0, 5, 1, 3, 2, 4, 6))  # slab, h, g, q, t, r, e
    return tl.reshape(values, (pairs.shape[0] * 2 * pairs.shape[1], pairs.shape[3] * 4))


@triton.jit
def by_row(words: tl.tensor, PLACE: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Those bits of each half of a record's `[slab, g]` words, as `[row, 1]`."""
    both = tl.join(words >> PLACE, words >> 16 + PLACE) & (1 << BITS) - 1
    return tl.reshape(tl.permute(both, (0, 2, 1)), (words.shape[0] * 2 * words.shape[1],))[:, None]


@triton.jit
def number(bits: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Reference: `Field.values`."""
    if KIND == "f16":
        value = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == "f32" or KIND == "bf16":
        value = (bits << (16 if KIND == "bf16" else 0)).to(tl.float32, bitcast=True)
    elif KIND == "e5m5":
        value = ((bits << _STEP_SHIFT) + _LEAST_STEP).to(tl.float32, bitcast=True)
    elif KIND == "e8m0":
        value = tl.maximum(bits << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif KIND == "e4m3":
        value = (bits << 24 & word(1 << 31) | (bits & 127) << 20).to(tl.float32, bitcast=True) * 2.0**120
    elif KIND == "s8":
        value = bits.to(tl.int8).to(tl.float32)
    elif KIND == "quarters" or KIND == "fours":
        value = bits.to(tl.float32) * (4.0 if KIND == "fours" else 0.25)
    else:
        value = bits.to(tl.float32)
    return value
