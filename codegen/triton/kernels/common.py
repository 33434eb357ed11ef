"""Precision, ordering, a few functions, and the tables that describe a round."""

import triton
import triton.language as tl
from triton.language.extra import cuda

from specc.ir import types
from specc.runtime.artifact import tables

PAGE = tl.constexpr(types.PAGE_SIZE)
HIDDEN = tl.constexpr(float("-inf"))
NO_TOKEN = tl.constexpr(tables.NO_TOKEN)
ROW_WIDTH = tl.constexpr(len(tables.Row))
SEQUENCE, POSITION, SLOT, PARENT = (tl.constexpr(int(each)) for each in tables.Row)
_PREFETCH = tl.constexpr(
    "{.reg .pred p; mov.u32 $0, %tid.x; setp.lt.u32 p, $0, $3; @p cp.async.bulk.prefetch.L2.global [$1], $2;}"
)


@triton.jit
def wait_for_previous(STARTS_NEXT: tl.constexpr) -> None:
    """Every block must. The next kernel may start only then, when all before this one have ended."""
    cuda.gdc_wait()
    if STARTS_NEXT:
        cuda.gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor, BYTES: tl.constexpr) -> None:
    """Into L2. Threads past the addresses hold copies of them, and do nothing."""
    operands = addresses, tl.full([], BYTES, tl.int32), tl.full([], addresses.shape[0], tl.int32)
    tl.inline_asm_elementwise(_PREFETCH, "=&r,l,r,r", operands, tl.int32, False, 1)


@triton.jit
def narrowed(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.float16 == DTYPE and x.dtype != DTYPE:
        x = tl.clamp(x, -65504.0, 65504.0)
    return x.to(DTYPE)


@triton.jit
def nan_as_infinity(x: tl.tensor) -> tl.tensor:
    """So that a maximum cannot pass over it."""
    return tl.where(x < float("inf"), x, float("inf"))


@triton.jit
def pairwise_sum(x: tl.tensor, SUMS: tl.constexpr) -> tl.tensor:
    """Of runs of columns, leaving `SUMS` in a row. The order of `tl.sum` would follow the tile's shape."""
    for _ in tl.static_range(16):
        if x.shape[1] > SUMS:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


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
