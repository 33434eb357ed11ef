"""Matmul on tensor cores. References: ops.linear, ops.routed_linear.

Grid    tiles of rows, tiles of outputs, and parts of the inner dimension
Why     a narrow matrix has too few tiles to fill a GPU, so its sums are split. The block that finishes
        last adds the parts in a fixed order and runs the epilogue, with no second launch
"""

import triton
import triton.language as tl

from specc.codegen.triton.kernels import quantized
from specc.codegen.triton.kernels.common import dot


@triton.jit
def product(
    inputs: tl.tensor,
    is_row: tl.tensor,
    weights: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    LAST: tl.constexpr,
    COLUMNS: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """For the outputs from `first`, over `LENGTH` inner columns from `start`. `LAST` is the last output.

    `inputs` points at each row of the tile. `BITS` is 0 unless the weights are quantized.
    """
    total, columns = tl.zeros([inputs.shape[0], COLUMNS], tl.float32), first + tl.arange(0, COLUMNS)
    outputs, is_column = weights + columns.to(tl.int64) * PITCH, columns <= LAST
    for step in range(0, LENGTH, DEPTH):
        inner = start + step + tl.arange(0, DEPTH)
        x = tl.load(inputs[:, None] + inner[None, :], is_row[:, None] & (inner < WIDTH)[None, :], 0.0)
        if BITS:
            stored = quantized.tile(weights, first, start + step, LAST, PITCH, COLUMNS, DEPTH, BITS)
        else:
            stored = tl.load(
                outputs[None, :] + inner[:, None], is_column[None, :] & (inner < PITCH)[:, None], 0.0
            )
        total = dot(x, stored, total)
    return total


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
def route(
    routes: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    CHOICES: tl.constexpr,
    EXPERTS: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """A block for each expert lists the choices that went to it, after their number."""
    expert, choices = tl.program_id(1), tl.arange(0, MOST)
    is_choice = choices < tl.load(count) * CHOICES
    is_ours = is_choice & (
        tl.minimum(tl.maximum(tl.load(ids + choices, is_choice, 0), 0), EXPERTS - 1) == expert
    )
    listed = routes + expert * (MOST + 1)
    tl.store(listed + tl.cumsum(is_ours.to(tl.int32), 0), choices, is_ours)
    tl.store(listed, tl.sum(is_ours.to(tl.int32)))


@triton.jit
def routed(
    out: tl.tensor,
    x: tl.tensor,
    experts: tl.tensor,
    routes: tl.tensor,
    OUT_PITCH: tl.constexpr,
    X_PITCH: tl.constexpr,
    INPUTS: tl.constexpr,
    CHOICES: tl.constexpr,
    MOST: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERT_ROWS: tl.constexpr,
    LAST: tl.constexpr,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """An expert that no row chose is never read."""
    expert, columns = tl.program_id(2), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    listed, is_column = routes + expert * (MOST + 1), columns < OUTPUTS
    size = tl.load(listed)
    for first in range(tl.program_id(0) * ROWS, size, tl.num_programs(0) * ROWS):
        is_row = first + tl.arange(0, ROWS) < size
        choices = tl.load(listed + 1 + first + tl.arange(0, ROWS), is_row, 0)
        inputs = x + choices // CHOICES * X_PITCH + choices % INPUTS * WIDTH
        total = product(
            inputs,
            is_row,
            experts,
            expert * EXPERT_ROWS + tl.program_id(1) * COLUMNS,
            0,
            LAST,
            COLUMNS,
            WIDTH,
            WIDTH,
            PITCH,
            DEPTH,
            BITS,
        )
        results = out + choices // CHOICES * OUT_PITCH + choices % CHOICES * OUTPUTS
        tl.store(results[:, None] + columns[None, :], total, is_row[:, None] & is_column[None, :])
