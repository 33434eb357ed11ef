"""Picks that skip the whole row of logits when no option reads it. References: ops.composites."""

import math
from collections.abc import Sequence
from typing import Any

from specc.codegen.tvm import maths
from specc.codegen.tvm.builder import (
    LANES,
    Expr,
    cast,
    equal,
    lane_numbers,
    lanes_below,
    larger,
    select,
    smaller,
    splat,
)
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.kernels.matmul import products
from specc.codegen.tvm.kernels.recycling import teaches
from specc.codegen.tvm.kernels.routing import spread_row
from specc.codegen.tvm.kernels.sampling import Picker
from specc.codegen.tvm.kernels.scores import RowScores
from specc.ir import ops
from specc.ir.formulas import Formula
from specc.runtime.artifact.tables import NO_TOKEN


@kernel(ops.head_and_pick)
def head_and_pick(
    k: Kernel,
    logits: Matrix,
    tokens: Matrix,
    x: Matrix,
    weights: Sequence[Matrix],
    epilogue: Formula,
    extras: Sequence[Matrix],
    *tables: Any,
) -> None:
    """Each thread keeps a vector of each row's best so far, and they are merged after a barrier."""
    picker, capacity = Picker(k, *tables), x.shape.capacity
    is_adjusted, is_stored = k.private(capacity, "int32"), k.private(capacity, "int32")
    assert picker.scored
    (peaks, their_peaks), (ids, their_ids) = (
        k.visible(capacity * LANES, each) for each in ("float32", "int32")
    )
    with k.loop(0, x.count) as row:
        is_adjusted[row] = cast(picker.needs_logits(row), "int32")
        is_taught = teaches(row, picker.scored, picker.rows, picker.sequences)
        is_stored[row] = select(is_taught, 1, is_adjusted[row])
        peaks.set_vector(row * LANES, splat(-math.inf))
        ids.set_vector(row * LANES, splat(0, "int32"))

    with products(k, x, weights, epilogue, extras) as (row, column, values):
        values, at = k.let(values), row * LANES
        with k.when(is_stored[row] > 0):
            logits[row].set_vector(column, values)
        counted = k.let(select(lanes_below(column, logits.width), maths.nan_as_infinity(values), -math.inf))
        peak, token = _better(k, (peaks.vector(at), ids.vector(at)), (counted, lane_numbers(column)))
        peaks.set_vector(at, peak)
        ids.set_vector(at, token)
    k.barrier()

    with k.split(x.count) as row:
        with k.when(is_adjusted[row] > 0):
            tokens[row][0] = picker.verify(row, RowScores(k, logits[row], logits.width))
        with k.when(equal(is_adjusted[row], 0)):
            best, where = k.cell(splat(-math.inf)), k.cell(splat(0, "int32"))
            with k.loop(0, k.threads) as thread:
                theirs = their_peaks(thread).vector(row * LANES), their_ids(thread).vector(row * LANES)
                peak, token = _better(k, (best.get(), where.get()), theirs)
                best.set(peak)
                where.set(token)
            peak = maths.across_lanes(k, best.get(), larger)
            tied = select(equal(best.get(), peak), where.get(), logits.width - 1)
            tokens[row][0] = select(maths.is_finite(peak), maths.across_lanes(k, tied, smaller), NO_TOKEN)


def _better(k: Kernel, held: tuple[Expr, Expr], new: tuple[Expr, Expr]) -> tuple[Expr, Expr]:
    """Of two scores and their tokens. Panels come in any order, so a tie goes by the token."""
    tied = select(equal(new[0], held[0]), smaller(new[1], held[1]), held[1])
    return k.let(select(new[0] > held[0], new[0], held[0])), k.let(select(new[0] > held[0], new[1], tied))


@kernel(ops.pick_among)
def pick_among(
    k: Kernel, tokens: Matrix, confidences: Matrix, logits: Matrix, ids: Matrix, vocabulary: int, *tables: Any
) -> None:
    picker = Picker(k, *tables)
    with k.split(logits.count) as i:
        needs_all = k.let(cast(picker.needs_logits(i), "int32"))
        with k.when(equal(needs_all, 0)):
            few = RowScores(k, logits[i], logits.width)
            picker.draft(i, few, few.best(), (tokens, confidences), ids[0])
        with k.when(needs_all > 0):
            spread_row(k, whole := k.private(vocabulary), logits[i], ids[0], logits.width, vocabulary)
            scores = RowScores(k, whole, vocabulary)
            picker.draft(i, scores, picker.choose(i, scores), (tokens, confidences))
