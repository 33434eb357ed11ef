"""Widening int4, int8 and fp8 weights to bfloat16, as `codegen/weights/fragments.py` lays them out.

A mask puts a pair of codes in the mantissas of two floats, and arithmetic then takes both at once. The
permutations only name the places that the values already have, so no lane passes one to another.
"""

import triton
import triton.language as tl

from specc.codegen.weights import fragments
from specc.ir import quantization

SLAB, BLOCK = tl.constexpr(fragments.SLAB), tl.constexpr(fragments.BLOCK)
_ZERO_BITS, _STEP_SHIFT = tl.constexpr(quantization.ZERO_BITS), tl.constexpr(quantization.STEP_SHIFT)
_LEAST_STEP = tl.constexpr(quantization.LEAST_STEP)
# Two bfloat16s each. In 32.0, a mantissa counts quarters, as int4's zero points do.
_ONES, _MINUS_ZEROS, _32, _MINUS_32 = map(tl.constexpr, (0x3F803F80, 0x80008000, 0x42004200, 0xC200C200))
_128, _MINUS_128, _MINUS_16, _640 = map(tl.constexpr, (0x43004300, 0xC300C300, 0xC180C180, 0x44204420))
_FP8_BIAS = tl.constexpr(0x7B807B80)  # 2**120, between the two formats' exponents


@triton.jit
def _word(BITS: tl.constexpr) -> tl.tensor:
    return tl.full([], BITS, tl.uint32)


@triton.jit
def _masked(words: tl.tensor, MASK: tl.constexpr, BASE: tl.constexpr) -> tl.tensor:
    """`words & MASK | BASE`, which the assembler would make two instructions."""
    operands = words, _word(MASK), _word(BASE)
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.uint32, True, 1
    )


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", (a, b, c), tl.uint32, True, 1
    )


@triton.jit
def _halves(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", (words,), (tl.bfloat16, tl.bfloat16), True, 1
    )


@triton.jit
def _twice(words: tl.tensor, half: tl.tensor) -> tl.tensor:
    """One half of each word in both halves. The instruction that reads it does this for nothing."""
    low, high = _halves(words)
    chosen = tl.where(half == 0, low, high)
    return tl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", (chosen,), tl.uint32, True, 1)


@triton.jit
def _scaled(pairs: tl.tensor, scales: tl.tensor) -> tl.tensor:
    low, high = _halves(_fma(pairs, scales, _word(_MINUS_ZEROS)))
    return tl.join(low, high)


@triton.jit
def _int4(words: tl.tensor, offsets: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return _scaled(_fma(_masked(words, 0x003C003C, _32), _word(_ONES), offsets), scales)


@triton.jit
def _int8(words: tl.tensor, offsets: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """A mantissa holds only 7 bits. The eighth makes -128 or -256, so that the sum is the code less 128."""
    centred = _fma(_masked(words, 0x007F007F, _128), _word(_ONES), _masked(words, 0x00800080, _MINUS_128))
    return _scaled(_fma(centred, _word(_ONES), offsets), scales)


@triton.jit
def _fp8(words: tl.tensor) -> tl.tensor:
    return _scaled((words & _word(_MINUS_ZEROS)) | ((words >> 4) & 0x07F007F0), _word(_FP8_BIAS))


@triton.jit
def tile(
    slabs: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """`DEPTH` columns from `start` of those `slabs`, which are pointers. fp8 is not yet scaled."""
    SLABS: tl.constexpr = slabs.shape[0]
    BLOCKS: tl.constexpr = DEPTH // BLOCK
    blocks = start // BLOCK + tl.arange(0, BLOCKS)
    if WIDTH % DEPTH != 0:
        blocks = tl.minimum(blocks, (WIDTH - 1) // BLOCK)
    starts, lanes = slabs[None, :] + blocks[:, None] * BLOCK_WORDS, tl.arange(0, 128)
    if DTYPE != "fp8":
        grids = tl.load(starts[:, :, None] + (BLOCK_WORDS - 16) + tl.arange(0, 16)[None, None, :])
        grids, half = tl.reshape(grids, (BLOCKS, SLABS, 8, 2)), tl.arange(0, 2)
        scales = ((grids >> 4) & 0x0FFC0FFC) + (_LEAST_STEP + (_LEAST_STEP >> 16))
    if DTYPE == "int4":
        words = tl.load(starts[:, :, None] + lanes[None, None, :], eviction_policy="evict_first")
        words = tl.reshape(words, (BLOCKS, SLABS, 8, 4, 2, 2))  # block, slab, g, t, group, h
        offsets = _twice(_masked(grids, 0x003F003F, _MINUS_32)[:, :, :, None, :, None], half)
        scales = _twice(scales[:, :, :, None, :, None], half)
        values = tl.join(
            tl.join(_int4(words << 2, offsets, scales), _int4(words >> 2, offsets, scales)),
            tl.join(_int4(words >> 6, offsets, scales), _int4(words >> 10, offsets, scales)),
        )
        values = tl.permute(values, (1, 5, 2, 0, 4, 8, 7, 3, 6))
    else:
        groups = starts[:, None, :] + tl.arange(0, 2)[None, :, None] * 128
        words = tl.load(groups[:, :, :, None] + lanes[None, None, None, :], eviction_policy="evict_first")
        words = tl.reshape(words, (BLOCKS, 2, SLABS, 8, 4, 2, 2))  # block, group, slab, g, t, q1, h
        if DTYPE == "int8":
            offsets = _fma(_masked(grids, 0x003F003F, _32), _word(_MINUS_16), _word(_640))
            offsets = _twice(tl.permute(offsets, (0, 3, 1, 2))[:, :, :, :, None, None, None], half)
            scales = _twice(tl.permute(scales, (0, 3, 1, 2))[:, :, :, :, None, None, None], half)
            values = tl.join(_int8(words, offsets, scales), _int8(words >> 8, offsets, scales))
        else:
            values = tl.join(_fp8(words << 8), _fp8(words))
        values = tl.permute(values, (2, 6, 3, 0, 1, 5, 8, 4, 7))
    return tl.reshape(values, (SLABS * SLAB, BLOCKS * BLOCK))


@triton.jit
def row_scales(weights: tl.tensor, rows: tl.tensor, SLAB_WORDS: tl.constexpr) -> tl.tensor:
    """Of fp8."""
    ends = weights + (rows // SLAB + 1).to(tl.int64) * SLAB_WORDS
    return tl.load(ends - SLAB + rows % SLAB).to(tl.float32, bitcast=True)


@triton.jit
def row(
    table: tl.tensor,
    entry: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    SLAB_WORDS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """One row of a table, exactly."""
    blocks = table + (entry // SLAB).to(tl.int64) * SLAB_WORDS + columns // BLOCK * BLOCK_WORDS
    g, h, group, q, t = entry % 8, entry // 8 % 2, columns // 32 % 2, columns // 8 % 4, columns // 2 % 4
    if DTYPE == "int4":
        words = tl.load(blocks + (g * 4 + t) * 4 + group * 2 + h, mask, 0)
        codes, unit = words >> (columns % 2 * 16 + q * 4).to(tl.uint32) & 15, 0.25
    else:
        words = tl.load(blocks + group * 128 + (g * 4 + t) * 4 + q // 2 * 2 + h, mask, 0)
        codes, unit = words >> (columns % 2 * 16 + q % 2 * 8).to(tl.uint32) & 255, 4.0
    if DTYPE == "fp8":
        values = _halves(
            _fma((codes & 128) << 8 | (codes & 127) << 4, _word(_FP8_BIAS), _word(_MINUS_ZEROS))
        )[0]
        return values.to(tl.float32) * row_scales(table, entry, SLAB_WORDS)
    else:
        grids = (
            tl.load(blocks + (BLOCK_WORDS - 16) + g * 2 + group, mask, 0) >> (16 * h).to(tl.uint32) & 0xFFFF
        )
        scales = ((grids >> _ZERO_BITS << _STEP_SHIFT) + _LEAST_STEP).to(tl.float32, bitcast=True)
        codes = codes ^ 128 if DTYPE == "int8" else codes
        return (codes.to(tl.float32) - (grids & 63).to(tl.float32) * unit) * scales
