"""Writing and reading the draft table. References: ops.recycling.

Grid    `recycle` has a few blocks for each order. Each owns some of the entries, and takes their rows in
        order, so that the table does not depend on how blocks are scheduled
"""

import triton
import triton.language as tl

from specc.codegen.triton.kernels import scores
from specc.codegen.triton.kernels.common import HIDDEN, PARENT, POSITION, ROW_WIDTH, SEQUENCE, places
from specc.ir.ops.round import recycling
from specc.runtime.artifact import tables
from specc.runtime.artifact.tables import Entry, Scored

_CANDIDATES, _ENTRY, _SCORED = map(tl.constexpr, (tables.CANDIDATES, tables.ENTRY_WIDTH, len(Scored)))
_KEY, _COUNT, _TOKENS, _WEIGHTS = (tl.constexpr(int(each)) for each in Entry)
_FACTOR, _BITS, _ORDERS = map(tl.constexpr, (recycling.HASH_FACTOR, recycling.KEY_BITS, recycling.ORDERS))
_SHARPNESS, _WHOLE, _MOST_ROWS = map(
    tl.constexpr, (recycling.SHARPNESS, recycling.WHOLE, recycling.MOST_ROWS)
)
_RECENT_ODDS, _RECENT, _MARKS = map(tl.constexpr, (recycling.RECENT_ODDS, recycling.RECENT, recycling.MARKS))
_FIRST_ODDS, _SECOND_ODDS, _THIRD_ODDS = map(tl.constexpr, recycling.ORDER_ODDS)
_KEY_MASK = tl.constexpr(2**recycling.KEY_BITS - 1)
_LANES = tl.constexpr(triton.next_power_of_2(recycling.ORDERS * tables.CANDIDATES))


@triton.jit
def likeliest_tokens(
    tokens: tl.tensor,
    shares: tl.tensor,
    logits: tl.tensor,
    teaches: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    ranks = tl.arange(0, _CANDIDATES)
    ids, weights = ranks * 0, tl.zeros([_CANDIDATES], tl.float32)
    if teaches > 0:  # noqa: SIM102 (both sides of an `and` would run)
        if scores.if_finite(teaches, logits, WIDTH, BLOCK) > 0:
            best, where = scores.best_by_lane(logits, WIDTH, BLOCK)
            peak = tl.max(best)
            for rank in range(_CANDIDATES):
                top, column = scores.winner(best, where, WIDTH)
                ids = tl.where(ranks == rank, tl.where(top > HIDDEN, column, 0), ids)
                weights = tl.where(ranks == rank, tl.exp((top - peak) * _SHARPNESS), weights)
                best, where = scores.without(logits, best, where, top, column, WIDTH)
            weights /= tl.sum(weights)
    tl.store(tokens + ranks, ids)
    tl.store(shares + ranks, weights)


@triton.jit
def text_at(history: tl.tensor, pages: tl.tensor, positions: tl.tensor, mask: tl.tensor) -> tl.tensor:
    mask &= positions >= 0
    return tl.load(history + places(pages, tl.maximum(positions, 0), mask), mask, -1)


@triton.jit
def _hashed(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (((key.to(tl.int64) + token + 1) * _FACTOR) & _KEY_MASK).to(tl.int32)


@triton.jit
def _slot(key: tl.tensor, order: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return order * SIZE + ((key.to(tl.int64) * SIZE) >> _BITS).to(tl.int32)


@triton.jit
def recycle(
    table: tl.tensor,
    likeliest: tl.tensor,
    shares: tl.tensor,
    scored: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    history: tl.tensor,
    page_table: tl.tensor,
    SIZE: tl.constexpr,
    PITCH: tl.constexpr,
    PAGES: tl.constexpr,
    OWNERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    order, owner, total = tl.program_id(1) // OWNERS, tl.program_id(1) % OWNERS, tl.load(count)
    for start in range(0, total, BLOCK):
        lanes = start + tl.arange(0, BLOCK)
        is_due = tl.load(shares + lanes * PITCH, lanes < total, 0.0) > 0
        row, keys = tl.load(scored + lanes * _SCORED, is_due, -1), lanes * 0
        pages = page_table + tl.load(rows + row * ROW_WIDTH + SEQUENCE, is_due, 0) * PAGES
        position = tl.load(rows + row * ROW_WIDTH + POSITION, is_due, -1)
        for back in tl.static_range(_ORDERS):
            earlier = text_at(history, pages, position - back, row < 0)
            token = tl.where(row < 0, earlier, tl.load(tokens + row, row >= 0, 0))
            keys = tl.where(order >= back, _hashed(keys, token), keys)
            row = tl.load(rows + row * ROW_WIDTH + PARENT, row >= 0, -1)
        waiting = tl.where(is_due & (_slot(keys, order, SIZE) % OWNERS == owner), lanes, total)
        while tl.min(waiting) < total:
            i = tl.min(waiting)
            key, waiting = tl.max(tl.where(lanes == i, keys, 0)), tl.where(lanes == i, total, waiting)
            _add(
                table + _slot(key, order, SIZE) * _ENTRY, key, likeliest + i * _CANDIDATES, shares + i * PITCH
            )


@triton.jit
def _add(entry: tl.tensor, key: tl.tensor, likeliest: tl.tensor, shares: tl.tensor) -> None:
    ranks, owner, count = tl.arange(0, _CANDIDATES), tl.load(entry + _KEY), tl.load(entry + _COUNT)
    held, weights = tl.load(entry + _TOKENS + ranks), tl.load(entry + _WEIGHTS + ranks)
    halvings = ((owner != key) | (count >= _MOST_ROWS)).to(tl.int32)
    count, weights = count >> halvings, weights >> halvings
    owner = tl.where(count > 0, owner, key)
    held, weights = tl.where(count > 0, held, 0), tl.where(count > 0, weights, 0)
    if owner == key:
        count += 1
        for rank in tl.static_range(_CANDIDATES):
            token, weight = tl.load(likeliest + rank), (tl.load(shares + rank) * _WHOLE).to(tl.int32)
            same, least = tl.min(tl.where(held == token, ranks, _CANDIDATES)), tl.min(weights)
            lightest = tl.min(tl.where(weights == least, ranks, _CANDIDATES))
            is_replaced = ranks == tl.where((same == _CANDIDATES) & (weight > least), lightest, -1)
            held = tl.where(is_replaced, token, held)
            weights = tl.where(is_replaced, weight, weights + tl.where(ranks == same, weight, 0))
    tl.debug_barrier()
    tl.store(entry + _KEY, owner)
    tl.store(entry + _COUNT, count)
    tl.store(entry + _TOKENS + ranks, held)
    tl.store(entry + _WEIGHTS + ranks, weights)
    tl.debug_barrier()


@triton.jit
def recent_marks(history: tl.tensor, pages: tl.tensor, last: tl.tensor) -> tl.tensor:
    positions = last - tl.arange(0, _RECENT)
    return tl.where(positions >= 0, text_at(history, pages, positions, positions >= 0) & (_MARKS - 1), -1)


@triton.jit
def recalled(
    table: tl.tensor,
    marks: tl.tensor,
    newest: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Tokens and their odds, which are 0 in the lanes past the last order."""
    lanes = tl.arange(0, _LANES)
    orders, ranks = lanes // _CANDIDATES, lanes % _CANDIDATES
    keys = _hashed(lanes * 0, newest)
    keys = tl.where(orders > 0, _hashed(keys, second), keys)
    keys = tl.where(orders > 1, _hashed(keys, third), keys)
    entries = table + _slot(keys, tl.minimum(orders, _ORDERS - 1), SIZE) * _ENTRY
    tokens, counts = tl.load(entries + _TOKENS + ranks), tl.load(entries + _COUNT)
    odds = tl.where(orders == 0, _FIRST_ODDS, tl.where(orders == 1, _SECOND_ODDS, _THIRD_ODDS)) / _WHOLE
    odds = odds / tl.sqrt_rn(tl.maximum(counts, 1).to(tl.float32)) * tl.load(entries + _WEIGHTS + ranks)
    is_recent = tl.max(((tokens & (_MARKS - 1))[:, None] == marks[None, :]).to(tl.int32), 1) > 0
    is_found = (tl.load(entries + _KEY) == keys) & (counts > 0) & (orders < _ORDERS)
    return tokens, tl.where(is_found, tl.where(is_recent, odds * _RECENT_ODDS, odds), 0.0)
