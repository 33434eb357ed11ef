"""Precision, functions that Triton's interpreter lacks, and the tables that describe a round."""

import os

import triton
import triton.language as tl
from triton.language.extra import cuda

from specc.ir import fields, types

# The interpreter truncates to bfloat16 and cannot compute in it, so there it is rounded and widened by hand.
INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")
PAGE = tl.constexpr(types.PAGE_SIZE)
HIDDEN = tl.constexpr(float("-inf"))
ROW_WIDTH = tl.constexpr(len(fields.Row))
SEQUENCE, POSITION, SLOT, PARENT = (tl.constexpr(int(each)) for each in fields.Row)


@triton.jit
def wait_for_previous() -> None:
    """Every block must: a kernel then ends only after all those before it."""
    if not INTERPRETED:
        cuda.gdc_wait()


@triton.jit
def narrowed(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE and INTERPRETED:
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    if tl.float16 == DTYPE:
        x = tl.clamp(x, -65504.0, 65504.0)
    return x.to(DTYPE)


@triton.jit
def dot(x: tl.tensor, stored: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + x @ stored`, with `x` rounded to the precision of `stored`."""
    rounded = narrowed(x, stored.dtype)
    if INTERPRETED:  # its `dot` is the host's BLAS, whose bits depend on the tile's shape
        total += tl.sum(rounded.to(tl.float32)[:, :, None] * stored.to(tl.float32)[None, :, :], 1)
    elif stored.dtype == tl.float32:
        total = tl.dot(rounded, stored, total, input_precision="ieee")
    else:
        total = tl.dot(rounded, stored, total)
    return total


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    decay, square = tl.exp(-2 * tl.abs(x)), x * x
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 1 / 16, x * series, tl.where(x < 0, -1.0, 1.0) * (1 - decay) / (1 + decay))


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    size, half = tl.exp(y * tl.log(tl.abs(x))), y / 2
    sign = tl.where(tl.floor(half) == half, 1.0, tl.where(tl.floor(y) == y, -1.0, float("nan")))
    return tl.where((y == 0) | (x == 1), 1.0, tl.where(x < 0, sign * size, size))


@triton.jit
def field(rows: tl.tensor, row: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(rows + row * ROW_WIDTH + FIELD)


@triton.jit
def places(pages: tl.tensor, slots: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Where slots lie in state that has one row a slot. 64 bits, since a cache may pass 2**31 elements."""
    return tl.load(pages + slots // PAGE, mask, 0).to(tl.int64) * PAGE + slots % PAGE


@triton.jit
def branch_slots(rows: tl.tensor, row: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """The slots of those positions along the row's branch."""
    slots, slot, position = positions, field(rows, row, SLOT), field(rows, row, POSITION)
    while (slot != position) & (row >= 0):
        slots = tl.where(positions == position, slot, slots)
        row = field(rows, row, PARENT)
        slot, position = field(rows, tl.maximum(row, 0), SLOT), field(rows, tl.maximum(row, 0), POSITION)
    return slots


@triton.jit
def branch_tokens(
    history: tl.tensor,
    pages: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    positions: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    return tl.load(history + places(pages, branch_slots(rows, row, positions), mask), mask, -1)
