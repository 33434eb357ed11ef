"""Passes over one row of logits. Nothing is sorted: top-k and top-p bisect for their threshold."""

import triton
import triton.language as tl

from specc.codegen.triton.kernels.common import HIDDEN, NO_TOKEN, nan_as_infinity
from specc.ir.ops.round import noise

_FIRST_SALT, _SECOND_SALT = map(tl.constexpr, noise.KEY_SALTS)
(_SHIFT_A, _FACTOR_A), (_SHIFT_B, _FACTOR_B) = (map(tl.constexpr, step) for step in noise.MIX_STEPS)
_SHIFT_C = tl.constexpr(noise.MIX_LAST_SHIFT)
_PAST_INFINITY = tl.constexpr(0x7F800001)
STAGES = tl.constexpr(3)  # one block reads a row, so it must ask well ahead


@triton.jit
def best_by_lane(scores: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each remainder of a column by `BLOCK`, the best score and its column.

    Ties go to the lower column.
    """
    best, where = tl.full([BLOCK], HIDDEN, tl.float32), tl.minimum(tl.arange(0, BLOCK), WIDTH)
    for start in tl.range(0, WIDTH, BLOCK, num_stages=STAGES):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(scores + columns, columns < WIDTH, HIDDEN)
        best, where = tl.where(values > best, values, best), tl.where(values > best, columns, where)
    return best, where


@triton.jit
def winner(best: tl.tensor, where: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    top = tl.max(best)
    return top, tl.minimum(tl.min(tl.where(best == top, where, WIDTH)), WIDTH - 1)


@triton.jit
def argmax(scores: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    best, where = best_by_lane(scores, WIDTH, BLOCK)
    return winner(best, where, WIDTH)[1]


@triton.jit
def if_finite(token: tl.tensor, logits: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """`NO_TOKEN` if a logit is NaN or the largest is infinite."""
    best = tl.full([BLOCK], HIDDEN, tl.float32)
    for start in tl.range(0, WIDTH, BLOCK, num_stages=STAGES):
        columns = start + tl.arange(0, BLOCK)
        best = tl.maximum(best, nan_as_infinity(tl.load(logits + columns, columns < WIDTH, HIDDEN)))
    return tl.where(tl.abs(tl.max(best)) < float("inf"), token, NO_TOKEN)


@triton.jit
def without(
    scores: tl.tensor,
    best: tl.tensor,
    where: tl.tensor,
    top: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`best_by_lane` of what ranks after the winner. Only the winner's own lane is read again."""
    BLOCK: tl.constexpr = best.shape[0]
    others = column % BLOCK + BLOCK * tl.arange(0, triton.next_power_of_2((WIDTH + BLOCK - 1) // BLOCK))
    values = tl.load(scores + others, others < WIDTH, HIDDEN)
    is_left = (others < WIDTH) & ((values < top) | ((values == top) & (others > column)))
    score = tl.max(tl.where(is_left, values, HIDDEN))
    heir, is_lane = (
        tl.min(tl.where(is_left & (values == score), others, WIDTH)),
        tl.arange(0, BLOCK) == column % BLOCK,
    )
    return tl.where(is_lane, score, best), tl.where(is_lane, heir, where)


@triton.jit
def rank(
    values: tl.tensor,
    columns: tl.tensor,
    scores: tl.tensor,
    count: tl.tensor,
    shift: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Stores the best `count` scores, less `shift`, and their columns."""
    best, where = best_by_lane(scores, WIDTH, BLOCK)
    for place in range(count):
        top, column = winner(best, where, WIDTH)
        tl.store(values + place, top - shift)
        tl.store(columns + place, column)
        best, where = without(scores, best, where, top, column, WIDTH)


@triton.jit
def total(scores: tl.tensor, peak: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Of exp(score - peak)."""
    sums = tl.zeros([BLOCK], tl.float32)
    for start in tl.range(0, WIDTH, BLOCK, num_stages=STAGES):
        columns = start + tl.arange(0, BLOCK)
        sums += tl.exp(tl.load(scores + columns, columns < WIDTH, HIDDEN) - peak)
    return tl.sum(sums)


@triton.jit
def _depth(scores: tl.tensor) -> tl.tensor:
    """Grows as a score falls from 0."""
    return scores.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _mass_above(scores: tl.tensor, depth: tl.tensor, BY_COUNT: tl.constexpr) -> tl.tensor:
    return tl.where(_depth(scores) < depth, 1.0 if BY_COUNT else tl.exp(scores), 0.0)


@triton.jit
def keep_likeliest(
    scores: tl.tensor, budget: tl.tensor, BY_COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Keeps each token whose betters number, or weigh, less than the budget. The peak must be 0.

    The lanes' best scores bound the threshold, and are usually all that lie above it. Then one more pass
    settles it.
    """
    best, _ = best_by_lane(scores, WIDTH, BLOCK)
    low, high = tl.full([], 0, tl.int32), tl.full([], _PAST_INFINITY, tl.int32)
    while high - low > 1:
        half = low + (high - low) // 2
        fits = tl.sum(_mass_above(best, half, BY_COUNT)) < budget
        low, high = tl.where(fits, half, low), tl.where(fits, high, half)
    middle, low, spent, is_halving = high - 1, low * 0, tl.full([], 0, tl.float32), high < 0
    while high - low > 1:
        above, nearest = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
        for start in tl.range(0, WIDTH, BLOCK, num_stages=STAGES):
            columns = start + tl.arange(0, BLOCK)
            values = tl.load(scores + columns, columns < WIDTH, HIDDEN)
            above += _mass_above(values, middle, BY_COUNT)
            nearest = tl.maximum(nearest, tl.where(_depth(values) < middle, _depth(values), 0))
        mass = tl.sum(above)
        fits = mass < budget
        low, high = tl.where(fits, middle, low), tl.where(fits, high, tl.max(nearest) + 1)
        # Halving alternates with trying the deepest score left, which ends the search once few are.
        is_halving = ~is_halving
        middle, spent = tl.where(is_halving, low + (high - low) // 2, high - 1), tl.where(fits, mass, spent)
    weight, earlier = 1.0 if BY_COUNT else tl.exp(-low.to(tl.float32, bitcast=True)), tl.full([], 0, tl.int32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        depths = _depth(tl.load(scores + columns, columns < WIDTH, HIDDEN))
        ties = (depths == low).to(tl.int32)
        is_cut = (depths > low) | (
            (depths == low) & (spent + (earlier + tl.cumsum(ties, 0) - 1) * weight >= budget)
        )
        earlier += tl.sum(ties)
        tl.store(scores + columns, HIDDEN, is_cut & (columns < WIDTH))
    tl.debug_barrier()


@triton.jit
def _mix(value: tl.tensor) -> tl.tensor:
    value = (value ^ (value >> _SHIFT_A)) * tl.full([], _FACTOR_A, tl.uint32)
    value = (value ^ (value >> _SHIFT_B)) * tl.full([], _FACTOR_B, tl.uint32)
    return value ^ (value >> _SHIFT_C)


@triton.jit
def gumbel(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """`seed` points at the seed's two words and the choice. Reference: ops.noise."""
    first, second = tl.full([], _FIRST_SALT, tl.uint32), tl.full([], _SECOND_SALT, tl.uint32)
    for i in tl.static_range(4):
        word = (position if i == 3 else tl.load(seed + i)).to(tl.uint32, bitcast=True)
        first, second = _mix(first ^ word), _mix(second ^ word)
    bits = _mix(_mix(tokens.to(tl.uint32) ^ first) + second)
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) / 2147483648.0, 1 - 1 / 16777216)
    # -log(1 - u), in a form that keeps the low bits of a small u.
    ratio = uniform / (2 - uniform)
    square = ratio * ratio
    series = ratio * (2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9)))))
    return -tl.log(tl.where(uniform < 0.25, series, -tl.log(1 - uniform)))
