"""Passes over one row of logits. Nothing is sorted: top-k and top-p bisect for their threshold."""

import triton
import triton.language as tl

from specc.codegen.triton.kernels.common import HIDDEN
from specc.ir.ops import noise

_FIRST_SALT, _SECOND_SALT = map(tl.constexpr, noise.KEY_SALTS)
(_SHIFT_A, _FACTOR_A), (_SHIFT_B, _FACTOR_B) = (map(tl.constexpr, step) for step in noise.MIX_STEPS)
_SHIFT_C = tl.constexpr(noise.MIX_LAST_SHIFT)


@triton.jit
def next_best(
    scores: tl.tensor, ceiling: tl.tensor, previous: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The column that ranks after `previous`, whose score is `ceiling`. Ties go to the lower column."""
    best, where = tl.full([BLOCK], HIDDEN, tl.float32), tl.full([BLOCK], WIDTH, tl.int32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(scores + columns, columns < WIDTH, HIDDEN)
        is_left = (values < ceiling) | ((values == ceiling) & (columns > previous))
        is_better = is_left & (columns < WIDTH) & ((values > best) | (where == WIDTH))
        best, where = tl.where(is_better, values, best), tl.where(is_better, columns, where)
    return tl.minimum(tl.min(tl.where(best == tl.max(best), where, WIDTH)), WIDTH - 1)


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
    ceiling, column = tl.full([], float("inf"), tl.float32), tl.full([], -1, tl.int32)
    for place in range(count):
        column = next_best(scores, ceiling, column, WIDTH, BLOCK)
        ceiling = tl.load(scores + column)
        tl.store(values + place, ceiling - shift)
        tl.store(columns + place, column)


@triton.jit
def total(scores: tl.tensor, peak: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Of exp(score - peak)."""
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        sums += tl.exp(tl.load(scores + columns, columns < WIDTH, HIDDEN) - peak)
    return tl.sum(sums)


@triton.jit
def _depth(scores: tl.tensor) -> tl.tensor:
    """Grows as a score falls from 0."""
    return scores.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def keep_likeliest(
    scores: tl.tensor, budget: tl.tensor, BY_COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Keeps each token whose betters number, or weigh, less than the budget. The peak must be 0."""
    low, high, spent = tl.full([], 0, tl.int32), tl.full([], 0x7F800001, tl.int32), tl.full([], 0, tl.float32)
    while high - low > 1:
        middle, above = low + (high - low) // 2, tl.zeros([BLOCK], tl.float32)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            values = tl.load(scores + columns, columns < WIDTH, HIDDEN)
            above += tl.where(_depth(values) < middle, 1.0 if BY_COUNT else tl.exp(values), 0.0)
        mass = tl.sum(above)
        fits = mass < budget
        low, high, spent = (
            tl.where(fits, middle, low),
            tl.where(fits, high, middle),
            tl.where(fits, mass, spent),
        )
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
