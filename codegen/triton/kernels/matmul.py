"""Parts of matmuls on tensor cores. References: ops.linear, ops.routed_linear.

Grid    tiles of rows, tiles of outputs, and parts of the inner dimension
Why     codes are widened in registers, as the left operand, and their scales apply to each group's sum.
        A narrow matrix has too few tiles to fill a GPU, so its sums are split. The block that finishes last
        adds the parts in order and runs the epilogue. With many rows, one block takes the same parts in turn
"""

import triton
import triton.language as tl

from specc.codegen.triton.kernels.common import narrowed, pairwise_sum


@triton.jit
def inputs(
    rows: tl.tensor,
    is_row: tl.tensor,
    start: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`COUNT` columns from `start`, in a loop that takes `DEPTH` at a time. `rows` are pointers."""
    inner, mask = start + tl.arange(0, COUNT), is_row[:, None]
    if WIDTH % DEPTH != 0:
        mask = mask & (inner < WIDTH)[None, :]
    return tl.load(rows[:, None] + inner[None, :], mask, 0.0)


@triton.jit
def weight_rows(
    weights: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, LAST: tl.constexpr, PITCH: tl.constexpr
) -> tl.tensor:
    """Pointers to `COUNT` rows, or to slabs if the weights are quantized.

    The last one repeats past the end.
    """
    return weights + tl.minimum(first + tl.arange(0, COUNT), LAST).to(tl.int64) * PITCH


@triton.jit
def plain_tile(rows: tl.tensor, start: tl.tensor, PITCH: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    inner = start + tl.arange(0, DEPTH)[None, :]
    if PITCH % DEPTH != 0:
        stored = tl.load(rows[:, None] + inner, inner < PITCH, 0.0)
    else:
        stored = tl.load(rows[:, None] + inner)
    return stored


@triton.jit
def products(stored: tl.tensor, x: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """`[outputs, rows]`."""
    return tl.dot(stored, tl.trans(narrowed(x, stored.dtype)), total, input_precision="ieee")


@triton.jit
def products_by_row(stored: tl.tensor, x: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`[rows, outputs]`."""
    return tl.dot(narrowed(x, stored.dtype), tl.trans(stored), total, input_precision="ieee")


@triton.jit
def is_last_part(counters: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Call it after storing this block's partial sums. It leaves the counter at 0 for the next launch."""
    counter = counters + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == PARTS - 1
    tl.debug_barrier()
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def sum_parts(partials: tl.tensor, mask: tl.tensor, PARTS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    total = tl.load(partials, mask, 0.0, cache_modifier=".cg")
    for part in tl.static_range(1, PARTS):
        total += tl.load(partials + part * STRIDE, mask, 0.0, cache_modifier=".cg")
    return total


@triton.jit
def store_squares(
    rows: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    is_row: tl.tensor,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """The sum of squares of each `RUN` columns of a tile, for the matmul that follows a norm."""
    OWN: tl.constexpr = values.shape[1] // RUN
    runs = tl.program_id(1) * OWN + tl.arange(0, OWN)[None, :]
    sums = pairwise_sum(tl.where(mask, values * values, 0.0), OWN)
    tl.store(rows[:, None] + runs, sums, is_row[:, None] & (runs < RUNS))


@triton.jit
def inverse_rms(
    squares: tl.tensor,
    is_row: tl.tensor,
    RUNS: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
) -> tl.tensor:
    runs = tl.arange(0, LANES)[None, :]
    total = pairwise_sum(tl.load(squares[:, None] + runs, is_row[:, None] & (runs < RUNS), 0.0), 1)
    return 1 / tl.sqrt_rn(total / WIDTH + EPSILON)


@triton.jit
def route(
    routes: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    CHOICES: tl.constexpr,
    EXPERTS: tl.constexpr,
    MOST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A block for each expert lists the choices that went to it, after their number."""
    expert, total = tl.program_id(1), tl.load(count) * CHOICES
    listed, size = routes + expert * (MOST + 1), total * 0
    for start in range(0, total, BLOCK):
        choices = start + tl.arange(0, BLOCK)
        chosen = tl.minimum(tl.maximum(tl.load(ids + choices, choices < total, 0), 0), EXPERTS - 1)
        is_ours = (choices < total) & (chosen == expert)
        tl.store(listed + size + tl.cumsum(is_ours.to(tl.int32), 0), choices, is_ours)
        size += tl.sum(is_ours.to(tl.int32))
    tl.store(listed, size)
