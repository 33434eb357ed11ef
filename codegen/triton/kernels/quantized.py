"""Reading int8 and int4 weights, as `codegen/packing.py` lays them out."""

import triton
import triton.language as tl

from specc.codegen.triton.kernels.common import narrowed
from specc.ir import quantization

_GROUP, _ZERO_BITS = tl.constexpr(quantization.GROUP), tl.constexpr(quantization.ZERO_BITS)
_ZEROS = tl.constexpr(1 << quantization.ZERO_BITS)
_STEP_SHIFT, _LEAST_STEP = tl.constexpr(quantization.STEP_SHIFT), tl.constexpr(quantization.LEAST_STEP)
# A code that is put in this float's bits, two places up, adds to it exactly. Converting would be slower.
_BASE, _BASE_BITS = tl.constexpr(float(1 << 21)), tl.constexpr((127 + 21) << 23)


@triton.jit
def _blocks(
    weights: tl.tensor, panels: tl.tensor, groups: tl.tensor, PITCH: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    return weights + (panels.to(tl.int64) * (PITCH // _GROUP) + groups) * (_GROUP * (4 * BITS + 2))


@triton.jit
def _values(words: tl.tensor, shift: tl.tensor, grids: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    grids = grids.to(tl.int32)
    step = (((grids >> _ZERO_BITS) << _STEP_SHIFT) + _LEAST_STEP).to(tl.float32, bitcast=True)
    zero = (grids & (_ZEROS - 1)).to(tl.float32) * ((1 << BITS) / _ZEROS) + _BASE
    codes = (((words >> shift) & ((1 << BITS) - 1)) << 2) | _BASE_BITS
    return (codes.to(tl.float32, bitcast=True) - zero) * step


@triton.jit
def _four(words: tl.tensor, grids: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """A value from each byte, along two new axes."""
    first = narrowed(_values(words, SHIFT, grids, BITS), tl.bfloat16)
    second = narrowed(_values(words, SHIFT + 8, grids, BITS), tl.bfloat16)
    third = narrowed(_values(words, SHIFT + 16, grids, BITS), tl.bfloat16)
    fourth = narrowed(_values(words, SHIFT + 24, grids, BITS), tl.bfloat16)
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@triton.jit
def tile(
    weights: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    LAST: tl.constexpr,
    PITCH: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """`[DEPTH, COLUMNS]` in bfloat16. Past the matrix's edges it repeats the last blocks."""
    panels = tl.minimum(first // _GROUP + tl.arange(0, COLUMNS // _GROUP), LAST // _GROUP)[
        :, None, None, None
    ]
    groups = tl.minimum(start // _GROUP + tl.arange(0, DEPTH // _GROUP), PITCH // _GROUP - 1)[
        None, None, :, None
    ]
    blocks, lanes = _blocks(weights, panels, groups, PITCH, BITS), tl.arange(0, _GROUP)[None, :, None, None]
    words = tl.load(
        blocks.to(tl.pointer_type(tl.int32)) + tl.arange(0, BITS)[None, None, None, :] * _GROUP + lanes
    )
    grids = tl.load((blocks + 4 * BITS * _GROUP).to(tl.pointer_type(tl.uint16)) + lanes)
    values = _four(words, grids, 0, BITS)
    if BITS == 4:
        values = tl.permute(tl.join(values, _four(words, grids, 4, BITS)), (0, 1, 2, 3, 6, 4, 5))
    return tl.trans(tl.reshape(values, (COLUMNS, DEPTH)))


@triton.jit
def row(
    table: tl.tensor,
    entry: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    PITCH: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    blocks, within = _blocks(table, entry // _GROUP, columns // _GROUP, PITCH, BITS), columns % _GROUP
    words = tl.load(
        blocks.to(tl.pointer_type(tl.int32)) + within * BITS // 32 * _GROUP + entry % _GROUP, mask, 0
    )
    grids = tl.load((blocks + 4 * BITS * _GROUP).to(tl.pointer_type(tl.uint16)) + entry % _GROUP, mask, 0)
    return _values(words, within % 4 * 8 + within // 4 % (8 // BITS) * 4, grids, BITS)
