"""Short convolutions and linear recurrences. References: ops.recurrent.

A slot holds a recurrence as `[head][value column][key channel]`, so that a sum over channels stays in a
warp. `own` is a sequence's row of the slot table. Logs are overwritten by a later kernel than reads them.
"""

import triton
import triton.language as tl

from specc.codegen.triton.kernels.common import PARENT, field
from specc.runtime.artifact.tables import SlotField

_SOURCE, _DESTINATION, _FIRST_ROW, _KEPT, _DRAFTS, _ACCEPTED = (tl.constexpr(int(each)) for each in SlotField)
_PATH = tl.constexpr(len(SlotField))


@triton.jit
def _slot(state: tl.tensor, own: tl.tensor, FIELD: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return state + tl.maximum(tl.load(own + FIELD), 0).to(tl.int64) * WIDTH


@triton.jit
def first_draft(own: tl.tensor) -> tl.tensor:
    return tl.load(own + _FIRST_ROW) + tl.load(own + _KEPT)


@triton.jit
def rows_end(own: tl.tensor) -> tl.tensor:
    return first_draft(own) + tl.load(own + _DRAFTS)


@triton.jit
def new_tail(tail: tl.tensor, own: tl.tensor, TAIL: tl.constexpr) -> tl.tensor:
    return _slot(tail, own, _DESTINATION, TAIL)


@triton.jit
def new_entry(
    log: tl.tensor, own: tl.tensor, row: tl.tensor, LOG: tl.constexpr, ENTRY: tl.constexpr
) -> tl.tensor:
    """Where a draft's inputs go."""
    return _slot(log, own, _DESTINATION, LOG) + (row - first_draft(own)) * ENTRY


@triton.jit
def earlier(
    row: tl.tensor,
    back: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    tail: tl.tensor,
    log: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    own: tl.tensor,
    TAIL: tl.constexpr,
    LOG: tl.constexpr,
    ENTRY: tl.constexpr,
    PITCH: tl.constexpr,
) -> tl.tensor:
    """The input that many positions before the row: an ancestor's, a logged one, or in the tail."""
    left = row * 0 + back
    while (left > 0) & (row >= 0):
        row = field(rows, row, PARENT)
        left -= 1
    place = tl.load(own + _ACCEPTED) - 1 - left
    logged = _slot(log, own, _SOURCE, LOG) + tl.load(own + _PATH + place, place >= 0, 0) * ENTRY
    stored = tl.where(place >= 0, logged, _slot(tail, own, _SOURCE, TAIL) + TAIL + place * ENTRY)
    exists = columns * 0 + tl.maximum(row, tl.load(own + _SOURCE)) >= 0
    return tl.load(tl.where(row >= 0, x + row * PITCH, stored) + columns, mask & exists, 0.0)


@triton.jit
def scan(
    out: tl.tensor,
    state: tl.tensor,
    log: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    decays: tl.tensor,
    rates: tl.tensor,
    exponents: tl.tensor,
    rows: tl.tensor,
    own: tl.tensor,
    OUT_PITCH: tl.constexpr,
    QUERY_PITCH: tl.constexpr,
    KEY_PITCH: tl.constexpr,
    VALUE_PITCH: tl.constexpr,
    DECAY_PITCH: tl.constexpr,
    RATE_PITCH: tl.constexpr,
    EXPONENT_PITCH: tl.constexpr,
    STATE: tl.constexpr,
    LOG: tl.constexpr,
    ENTRY: tl.constexpr,
    VALUE_AT: tl.constexpr,
    DECAY_AT: tl.constexpr,
    RATE_AT: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BY_ELEMENT: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    HAS_RATES: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Takes one tile of one head through a sequence's rows, in registers.

    A draft that does not follow its parent starts again from the anchor. Every step is the one below, so
    logged rows, kept rows and drafts cannot round differently.
    """
    head, channels = tl.program_id(1), tl.arange(0, CHANNELS)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_channel, is_column = channels < KEY_WIDTH, columns < VALUE_WIDTH
    key_at, value_at = head // GROUP * KEY_WIDTH + channels, head * VALUE_WIDTH + columns
    tile, mask = value_at[:, None] * KEY_WIDTH + channels[None, :], is_column[:, None] & is_channel[None, :]
    first, drafts, accepted = tl.load(own + _FIRST_ROW), first_draft(own), tl.load(own + _ACCEPTED)
    exists = tile * 0 + tl.load(own + _SOURCE) >= 0
    current = tl.load(_slot(state, own, _SOURCE, STATE) + tile, mask & exists, 0.0)
    kept = tl.zeros_like(current)
    if BY_ELEMENT:
        powers = tl.load(exponents + channels[None, :] * EXPONENT_PITCH + value_at[:, None], mask, 0.0)
    for row in range(first - accepted, rows_end(own)):
        is_logged, hops = row < first, first * 0 + 1
        number = tl.load(own + _PATH + accepted + row - first, is_logged, 0)
        entry = _slot(log, own, _SOURCE, LOG) + number * ENTRY
        ancestor = field(rows, tl.maximum(row, first), PARENT)
        if (row >= drafts) & (ancestor != row - 1):
            current = kept
            while ancestor >= drafts:
                ancestor = field(rows, ancestor, PARENT)
                hops += 1
        for hop in range(hops):
            node = tl.maximum(row, first)
            for _ in range(hops - 1 - hop):
                node = field(rows, node, PARENT)
            key = tl.load(tl.where(is_logged, entry, keys + node * KEY_PITCH) + key_at, is_channel, 0.0)
            given = tl.where(is_logged, entry + VALUE_AT, values + node * VALUE_PITCH)
            written = tl.load(given + value_at, is_column, 0.0)
            decay = tl.where(is_logged, entry + DECAY_AT, decays + node * DECAY_PITCH)
            if BY_ELEMENT:
                current *= tl.exp(powers * tl.load(decay + value_at, is_column, 0.0)[:, None])
            elif BY_CHANNEL:
                current *= tl.load(decay + head * KEY_WIDTH + channels, is_channel, 0.0)[None, :]
            else:
                current *= tl.load(decay + head)
            if HAS_RATES:
                rate = tl.load(tl.where(is_logged, entry + RATE_AT, rates + node * RATE_PITCH) + head)
                written = rate * (written - tl.sum(current * key[None, :], 1))
            current += written[:, None] * key[None, :]
        if row >= first:
            query = tl.load(queries + row * QUERY_PITCH + key_at, is_channel, 0.0)
            tl.store(out + row * OUT_PITCH + value_at, tl.sum(current * query[None, :], 1), is_column)
        kept = tl.where(row < drafts, current, kept)
    tl.store(_slot(state, own, _DESTINATION, STATE) + tile, kept, mask)
