"""The kernels that need a schedule of their own on a GPU. They use no tensor cores.

A slot of a cache holds every head's key, then every head's value.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from specc.codegen.plan.gpu import Grid
from specc.codegen.tvm import maths
from specc.codegen.tvm.builder import (
    Expr,
    Pointer,
    both,
    cast,
    div,
    equal,
    larger,
    mod,
    select,
    smaller,
    splat,
)
from specc.codegen.tvm.cuda.kernel import THREADS, WARP, CudaKernel
from specc.codegen.tvm.formulas import emit_formula
from specc.codegen.tvm.kernel import Matrix
from specc.codegen.tvm.kernels.attention_softmax import seen_positions
from specc.codegen.tvm.kernels.cache import off_the_trunk
from specc.ir import ops
from specc.ir.attention import Attention, KvHeads, Reach
from specc.ir.formulas import Formula
from specc.ir.op import Op
from specc.ir.ops.model.routing import expert_rows
from specc.ir.types import PAGE_SIZE
from specc.runtime.artifact.tables import Move, Row

_ROWS, _OUTPUTS = 8, 2  # of a warp's tile
_BLOCK_OUTPUTS = THREADS // WARP * _OUTPUTS
_ATTENTION_BLOCKS = 256
SCHEDULES: dict[Op, Callable[..., None]] = {}


def schedule(op: Op) -> Callable[[Callable[..., None]], Any]:
    """Marks a kernel that takes the place of the CPU's."""
    return lambda write: SCHEDULES.setdefault(op, write)


def _products(
    k: CudaKernel, inputs: Sequence[Pointer], outputs: Sequence[Pointer], width: int
) -> list[list[Expr]]:
    """Each input with each row of weights. A warp's threads take the columns in turn; all get the sums."""
    sums, lane = [[k.cell(splat(0.0)) for _ in outputs] for _ in inputs], k.let(mod(k.lane, WARP))
    with k.loop(lane, width, WARP) as column:
        weights = [k.let(maths.widened(each[column])) for each in outputs]
        for source, totals in zip(inputs, sums, strict=True):
            value = source[column]
            for weight, total in zip(weights, totals, strict=True):
                total.set(maths.intrinsic("fma", value, weight, total.peek()))
    return [
        [maths.across_lanes(k, each.get(), lambda a, b: a + b, WARP) for each in totals] for totals in sums
    ]


def _own_outputs(k: CudaKernel) -> list[Expr]:
    return [k.let(k.tile * _BLOCK_OUTPUTS + div(k.lane, WARP) * _OUTPUTS + i) for i in range(_OUTPUTS)]


@schedule(ops.linear)
def linear(
    k: CudaKernel,
    out: Matrix,
    x: Matrix,
    weights: Sequence[Matrix],
    epilogue: Formula,
    extras: Sequence[Matrix],
) -> None:
    k.launch.grid, count = Grid(-(-out.width // _BLOCK_OUTPUTS), rows_per_block=_ROWS), x.count
    with k.when(k.thread * _ROWS < count), k.divergent():
        rows, columns = [k.let(k.thread * _ROWS + i) for i in range(_ROWS)], _own_outputs(k)
        matrix_rows = [each[k.let(smaller(column, out.width - 1))] for each in weights for column in columns]
        sums = _products(k, [x[k.let(smaller(row, count - 1))] for row in rows], matrix_rows, x.width)
        # Each of the first lanes keeps one element, so that the epilogue runs once.
        lane, kept = k.let(mod(k.lane, WARP)), [k.cell(splat(0.0)) for _ in weights]
        for i, totals in enumerate(sums):
            for j, total in enumerate(totals):
                cell = kept[j // _OUTPUTS]
                cell.set(select(equal(lane, i * _OUTPUTS + j % _OUTPUTS), total, cell.peek()))
        row, column = k.let(rows[0] + div(lane, _OUTPUTS)), k.let(columns[0] + mod(lane, _OUTPUTS))
        with k.when(both(lane < _ROWS * _OUTPUTS, row < count, column < out.width)):
            operands = [each.get() for each in kept] + [
                k.let(maths.widened(each[row][column])) for each in extras
            ]
            out[row][column] = emit_formula(k, epilogue, operands)


@schedule(ops.routed_linear)
def routed_linear(k: CudaKernel, out: Matrix, x: Matrix, experts: Matrix, ids: Matrix, outputs: int) -> None:
    k.launch.grid = Grid(-(-outputs // _BLOCK_OUTPUTS), per_row=ids.width)
    row, choice = k.let(div(k.thread, ids.width)), k.let(mod(k.thread, ids.width))
    with k.when(row < ids.count), k.divergent():
        expert = smaller(larger(ids[row][choice], 0), experts.shape.capacity // expert_rows(outputs) - 1)
        columns, source = _own_outputs(k), x[row] + mod(choice, x.width // experts.width) * experts.width
        matrix_rows = [
            experts[k.let(expert * expert_rows(outputs) + smaller(each, outputs - 1))] for each in columns
        ]
        for column, total in zip(columns, _products(k, [source], matrix_rows, experts.width)[0], strict=True):
            with k.when(both(equal(mod(k.lane, WARP), 0), column < outputs)):
                out[row][choice * outputs + column] = total


def _entry(cache: Matrix, pages: Pointer, slot: Expr) -> Pointer:
    return cache[pages[div(slot, PAGE_SIZE)]] + mod(slot, PAGE_SIZE) * (cache.width // PAGE_SIZE)


@schedule(ops.write_cache)
def write_cache(
    k: CudaKernel,
    cache: Matrix,
    keys: Matrix,
    values: Matrix | None,
    rows: Matrix,
    page_table: Matrix,
    heads: KvHeads,
) -> None:
    with k.split(rows.count) as row:
        entry = _entry(cache, page_table[rows[row][Row.SEQUENCE]], rows[row][Row.SLOT])
        for start, part in ((0, keys), (keys.width, values)) if values else ((0, keys),):
            with k.each(part.width) as column:
                entry[start + column] = maths.narrowed(k, part[row][column], entry.dtype)


@schedule(ops.move_entries)
def move_entries(k: CudaKernel, cache: Matrix, moves: Matrix, page_table: Matrix, heads: KvHeads) -> None:
    k.launch.grid = Grid(most=1)
    with k.loop(0, moves.count) as move:
        pages = page_table[moves[move][Move.SEQUENCE]]
        source, destination = (
            _entry(cache, pages, moves[move][each]) for each in (Move.SOURCE, Move.DESTINATION)
        )
        with k.each(cache.width // PAGE_SIZE) as column:
            destination[column] = source[column]


@schedule(ops.attention)
def attention(
    k: CudaKernel,
    out: Matrix,
    queries: Matrix,
    cache: Matrix,
    rows: Matrix,
    page_table: Matrix,
    spec: Attention,
    per_head: Sequence[Matrix] = (),
) -> None:
    """A block for each query. Its threads take positions for the scores, then columns for the sums."""
    heads, size, softcap = spec.heads, spec.heads.key_width, spec.softcap
    query_heads, longest = queries.width // size, page_table.width * PAGE_SIZE
    sinks, slopes, biases = spec.operands(per_head)
    k.launch.grid = Grid(per_row=query_heads, most=_ATTENTION_BLOCKS)
    slots, scores = k.private(longest, "int32"), k.private(longest)
    with k.split(rows.count * query_heads) as item:
        row, head = k.let(div(item, query_heads)), k.let(mod(item, query_heads))
        pages, kv_head = page_table[rows[row][Row.SEQUENCE]], div(head, query_heads // heads.count)
        key_offset, value_offset = k.let(kv_head * size), k.let(kv_head * heads.value_width)
        start, length = _visible(k, rows, row, spec.reach)
        with k.each(length) as i:
            slots[i] = start + i
        with off_the_trunk(k, rows, row) as ancestor, k.when(rows[ancestor][Row.POSITION] >= start):
            slots[rows[ancestor][Row.POSITION] - start] = rows[ancestor][Row.SLOT]

        best, total = k.cell(splat(-math.inf)), k.cell(splat(0.0))
        with k.each(length) as i:
            key = _entry(cache, pages, slots[i]) + key_offset
            score = _dot(k, size, lambda at: (queries[row][head * size + at], key[at])) * spec.scale
            if softcap:
                score = maths.tanh(k, score / softcap) * softcap
            if slopes:
                score -= slopes[row][head] * cast(rows[row][Row.POSITION] - start - i, "float32")
            if biases:
                distance = k.let(larger(rows[row][Row.POSITION] - start - i, 0))
                bias = biases[row][head * spec.relative + smaller(distance, spec.relative - 1)]
                score += select(distance < spec.relative, bias, 0.0)
            scores[i] = score = k.let(score)
            best.set(larger(best.peek(), score))
        peak = maths.across_lanes(k, best.get(), larger)
        with k.each(length) as i:
            scores[i] = weight = maths.exp(k, scores[i] - peak)
            total.add(weight)
        divisor = maths.lane_sum(k, total.get())
        if sinks:
            divisor = k.let(divisor + maths.exp(k, sinks[row][head] - peak))
        with k.each(heads.value_width) as column:
            at = (key_offset if heads.values_in_keys else heads.count * size + value_offset) + column
            out[row][head * heads.value_width + column] = (
                _dot(k, length, lambda i: (scores[i], _entry(cache, pages, slots[i])[at])) / divisor
            )


def _dot(k: CudaKernel, count: Expr, factors: Callable[[Expr], tuple[Expr, Expr]]) -> Expr:
    total = k.cell(splat(0.0))
    with k.loop(0, count) as i:
        left, stored = factors(i)
        total.set(maths.intrinsic("fma", left, maths.widened(stored), total.peek()))
    return total.get()


def _visible(k: CudaKernel, rows: Matrix, row: Expr, reach: Reach) -> tuple[Expr, Expr]:
    """The first position that a row sees, and how many."""
    position = rows[row][Row.POSITION]
    first, last = k.cell(position), k.cell(position)
    if reach.anchored or not reach.causal:
        with (
            k.loop(0, rows.count) as other,
            k.when(equal(rows[other][Row.SEQUENCE], rows[row][Row.SEQUENCE])),
        ):
            first.set(smaller(first.peek(), rows[other][Row.POSITION]))
            last.set(larger(last.peek(), rows[other][Row.POSITION]))
    start, end = seen_positions(position, first.get(), last.get(), reach)
    return k.let(start), k.let(end - start)
