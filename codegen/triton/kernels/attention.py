"""Paged grouped-query attention. Reference: ops.attention.

Grid    blocks take items from a list that `plan` makes once for all layers. An item is a key head, or a share
        of its query heads, and a tile: some rows of a chain, or one row off the trunk, which gathers its
        ancestors into their positions' places
Bits    chunk `c` of the positions always falls to part `c % PARTS`, and parts are folded in order. With few
        tiles, each part is an item and `join` folds them. With many, a block takes the parts in turn
"""

import math

import triton
import triton.language as tl

from specc.codegen.triton.kernels.common import (
    HIDDEN,
    POSITION,
    SEQUENCE,
    SLOT,
    branch_slots,
    field,
    narrowed,
    places,
    tanh,
    wait_for_previous,
)
from specc.ir.limits import MAX_DRAFTS

# A row of the plan has a tile's first row and its sequence's first and last. Row 0 also has the number of
# tiles, and of parts that are items (0 if none is). The last two columns are scratch, by sequence.
PLAN_WIDTH = tl.constexpr(8)
_ROW, _FIRST, _LAST, _TILES, _SPLIT, _, _FIRSTS, _LASTS = map(tl.constexpr, range(PLAN_WIDTH.value))
_LOWEST = tl.constexpr(-1e30)  # finite, so that a chunk with nothing visible changes nothing
_LOG2_E = tl.constexpr(math.log2(math.e))
_LONGEST_BRANCH = tl.constexpr(MAX_DRAFTS + 1)


@triton.jit
def plan(
    tiles: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    TILE_ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    PARTS: tl.constexpr,
    FEW_TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    total = tl.load(count)
    latest, made = total * 0, total * 0
    for start in range(0, total, BLOCK):
        row = tl.minimum(start + tl.arange(0, BLOCK), total - 1)
        sequence, is_row = field(rows, row, SEQUENCE), start + tl.arange(0, BLOCK) < total
        is_first = (row == 0) | (field(rows, tl.maximum(row - 1, 0), SEQUENCE) != sequence)
        is_last = (row == total - 1) | (field(rows, tl.minimum(row + 1, total - 1), SEQUENCE) != sequence)
        tl.store(tiles + sequence * PLAN_WIDTH + _FIRSTS, row, is_row & is_first)
        tl.store(tiles + sequence * PLAN_WIDTH + _LASTS, row, is_row & is_last)
        latest = tl.maximum(latest, tl.max(field(rows, row, POSITION)))
    tl.debug_barrier()
    for start in range(0, total, BLOCK):  # from the end, so that the tiles with the most to read come first
        row = tl.maximum(total - 1 - start - tl.arange(0, BLOCK), 0)
        own = tiles + field(rows, row, SEQUENCE) * PLAN_WIDTH
        first, is_branch = tl.load(own + _FIRSTS), field(rows, row, SLOT) != field(rows, row, POSITION)
        leads = (start + tl.arange(0, BLOCK) < total) & (is_branch | ((row - first) % TILE_ROWS == 0))
        tile = tiles + (made + tl.cumsum(leads.to(tl.int32), 0) - 1) * PLAN_WIDTH
        tl.store(tile + _ROW, row, leads)
        tl.store(tile + _FIRST, first, leads)
        tl.store(tile + _LAST, tl.load(own + _LASTS), leads)
        made += tl.sum(leads.to(tl.int32))
    parts = tl.minimum(latest // CHUNK + 1, PARTS)
    tl.store(tiles + _TILES, made)
    tl.store(tiles + _SPLIT, tl.where((made <= FEW_TILES) & (parts > 1), parts, 0))


@triton.jit
def _fold(
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
    next_mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    higher = tl.maximum(peak, next_peak)
    fading, weight = tl.exp2(peak - higher), tl.exp2(next_peak - higher)
    return (
        higher,
        total * fading + next_total * weight,
        tl.fma(next_mixed, weight[:, None], mixed * fading[:, None]),
    )


@triton.jit
def _sink_weight(sinks: tl.tensor, is_live: tl.tensor, peak: tl.tensor) -> tl.tensor:
    power = tl.load(sinks, is_live, 0.0) * _LOG2_E - peak
    return tl.exp2(tl.where(power > 100, 100.0, power))  # by then the output is as good as 0


@triton.jit
def _first_chunk(first: tl.tensor, parts: tl.tensor, number: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Of the part that comes `number`th, among the `parts` that have any chunk from `first` on."""
    wrap = (PARTS - first % PARTS) % PARTS
    return first + (number + tl.where(wrap < parts, wrap, 0)) % parts


@triton.jit
def _lanes(
    rows: tl.tensor, tile: tl.tensor, head: tl.tensor, GROUP: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each lane's row and query head, and whether the tile works for it."""
    row, last, lanes = tl.load(tile + _ROW), tl.load(tile + _LAST), tl.arange(0, TILE)
    members = tl.minimum(row + lanes // GROUP, last)
    is_live = (lanes < TILE // GROUP * GROUP) & (row + lanes // GROUP <= last)
    is_live &= (members == row) | (field(rows, members, SLOT) == field(rows, members, POSITION))
    return members, head * GROUP + lanes % GROUP, is_live


@triton.jit
def attend(
    out: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    page_table: tl.tensor,
    OUT_PITCH: tl.constexpr,
    PITCH: tl.constexpr,
    PAGES: tl.constexpr,
    HEADS: tl.constexpr,
    SHARES: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    UNIT: tl.constexpr,
    VALUES_IN_KEYS: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    RUN: tl.constexpr,
    CAUSAL: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ANCHORED: tl.constexpr,
    RELATIVE: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    PARTS: tl.constexpr,
    STAGES: tl.constexpr,
    WAITS_LATE: tl.constexpr,
    sinks: tl.tensor = None,
    SINKS_PITCH: tl.constexpr = 0,
    slopes: tl.tensor = None,
    SLOPES_PITCH: tl.constexpr = 0,
    biases: tl.tensor = None,
    BIASES_PITCH: tl.constexpr = 0,
) -> None:
    """The tables are older than the previous launch, so with `WAITS_LATE` they are read while it runs.

    `HEADS` counts each share of a key head. `UNIT` divides both sizes, and `RUN` is `Reach.chunk`.
    """
    KV_HEADS: tl.constexpr = HEADS // SHARES
    SLOT_UNITS: tl.constexpr = KV_HEADS * (SIZE + (0 if VALUES_IN_KEYS else VALUE_SIZE)) // UNIT
    split = tl.load(tiles + _SPLIT)
    for item in range(
        tl.program_id(0), tl.load(tiles + _TILES) * tl.maximum(split, 1) * HEADS, tl.num_programs(0)
    ):
        head, part = item % HEADS, item // HEADS % tl.maximum(split, 1)
        tile = tiles + item // HEADS // tl.maximum(split, 1) * PLAN_WIDTH
        row, last, columns = tl.load(tile + _ROW), tl.load(tile + _LAST), tl.arange(0, COLUMNS)
        kv_head, value_columns = head // SHARES, tl.arange(0, VALUE_COLUMNS)
        if VALUES_IN_KEYS:  # a key is then read as its value and the rest
            columns += VALUE_SIZE
        members, query_heads, is_live = _lanes(rows, tile, head, GROUP, TILE)
        positions, pages = field(rows, members, POSITION), page_table + field(rows, row, SEQUENCE) * PAGES
        starts, ends = positions * 0, positions + 1
        if not CAUSAL:
            ends = starts + field(rows, last, POSITION) + 1
        if WINDOW > 0 and ANCHORED:
            starts += tl.maximum(field(rows, tl.load(tile + _FIRST), POSITION) - WINDOW, 0)
        elif WINDOW > 0:
            starts, ends = tl.maximum(positions - WINDOW + 1, 0), tl.minimum(ends, positions + WINDOW)
        if RUN > 0:
            starts = tl.maximum(starts, positions // RUN * RUN)
        end, first_chunk = (
            tl.max(tl.where(is_live, ends, 0)),
            tl.min(tl.where(is_live, starts, 1 << 30)) // CHUNK,
        )
        chunks = (end - 1) // CHUNK + 1 - first_chunk
        parts = tl.minimum(chunks, PARTS)
        chunk = _first_chunk(first_chunk, parts, part, PARTS)
        own_chunks = tl.where(part < parts, tl.cdiv(first_chunk + chunks - chunk, PARTS), 0)

        # How far each of the branch's last positions lies from its slot, at the position's remainder.
        newest = field(rows, row, POSITION)
        near = newest - (newest + _LONGEST_BRANCH - tl.arange(0, _LONGEST_BRANCH)) % _LONGEST_BRANCH
        shifts = tl.reshape(branch_slots(rows, row, near) - near, (_LONGEST_BRANCH // CHUNK, CHUNK))
        if WAITS_LATE:
            wait_for_previous(True)

        is_element = is_live[:, None] & (columns < SIZE)[None, :]
        own_queries = queries + (members * PITCH + query_heads * SIZE)[:, None]
        query = narrowed(tl.load(own_queries + columns[None, :], is_element, 0.0), cache.dtype.element_ty)
        if VALUES_IN_KEYS:
            is_element = is_live[:, None] & (value_columns < VALUE_SIZE)[None, :]
            for_values = tl.load(own_queries + value_columns[None, :], is_element, 0.0)
            for_values = narrowed(for_values, cache.dtype.element_ty)
        if slopes is not None:
            slope = tl.load(slopes + members * SLOPES_PITCH + query_heads, is_live, 0.0) * _LOG2_E
        peak, total = tl.full([TILE], _LOWEST, tl.float32), tl.zeros([TILE], tl.float32)
        mixed = tl.zeros([TILE, VALUE_COLUMNS], tl.float32)
        all_peak, all_total, all_mixed, number = peak, total, mixed, part
        for _ in tl.range(tl.where(split > 0, own_chunks, chunks), num_stages=STAGES):
            at = chunk * CHUNK + tl.arange(0, CHUNK)
            is_ours = tl.arange(0, shifts.shape[0])[:, None] == chunk % shifts.shape[0]
            shift = tl.where(at + _LONGEST_BRANCH > newest, tl.sum(tl.where(is_ours, shifts, 0), 0), 0)
            units = places(pages, at + shift, at < end) * SLOT_UNITS + kv_head * (SIZE // UNIT)
            entries = cache + units[:, None] * UNIT
            is_key = (at < end)[:, None] & (columns < SIZE)[None, :]
            is_value = (at < end)[:, None] & (value_columns < VALUE_SIZE)[None, :]
            keys = tl.load(entries + columns[None, :], is_key, 0.0)
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if VALUES_IN_KEYS:
                values = tl.load(entries + value_columns[None, :], is_value, 0.0)
                scores = tl.dot(for_values, tl.trans(values), scores, input_precision="ieee")
            if SOFTCAP > 0:
                scores = tanh(scores * (SCALE / SOFTCAP)) * (SOFTCAP * _LOG2_E)
            else:
                scores *= SCALE * _LOG2_E
            if slopes is not None:
                scores -= slope[:, None] * (positions[:, None] - at[None, :]).to(tl.float32)
            if biases is not None:
                distances = positions[:, None] - at[None, :]
                own_biases = biases + (members * BIASES_PITCH + query_heads * RELATIVE)[:, None]
                is_near = is_live[:, None] & (distances >= 0) & (distances < RELATIVE)
                scores += tl.load(own_biases + distances, is_near, 0.0) * _LOG2_E
            within = tl.arange(0, CHUNK)[None, :]
            scores = tl.where(within < (ends - chunk * CHUNK)[:, None], scores, HIDDEN)
            if WINDOW > 0 or RUN > 0:
                scores = tl.where(within >= (starts - chunk * CHUNK)[:, None], scores, HIDDEN)
            higher = tl.maximum(peak, tl.max(scores, 1))
            fading, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
            peak, total = higher, total * fading + tl.sum(weights, 1)
            if not VALUES_IN_KEYS:
                after_key = KV_HEADS * SIZE + kv_head * (VALUE_SIZE - SIZE)
                values = tl.load(entries + value_columns[None, :] + after_key, is_value, 0.0)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * fading[:, None], input_precision="ieee")

            ends_part = chunk + PARTS >= first_chunk + chunks
            number += ends_part.to(tl.int32)
            chunk = tl.where(ends_part, _first_chunk(first_chunk, parts, number, PARTS), chunk + PARTS)
            # A part that goes on is folded with no weight. After one that ends, `mixed` fades at the next
            # key.
            ended = tl.where(ends_part, peak, HIDDEN)
            all_peak, all_total, all_mixed = _fold(all_peak, all_total, all_mixed, ended, total, mixed)
            peak, total = tl.where(ends_part, _LOWEST, peak), tl.where(ends_part, 0.0, total)

        members, query_heads, is_live = _lanes(rows, tile, head, GROUP, TILE)  # or they would spill
        is_element = is_live[:, None] & (value_columns < VALUE_SIZE)[None, :]
        if split > 0:
            results = (members * HEADS * GROUP + query_heads) * PARTS + part
            tl.store(scales + 2 * results, all_peak, is_live)
            tl.store(scales + 2 * results + 1, all_total, is_live)
            tl.store(sums + results[:, None] * VALUE_SIZE + value_columns[None, :], all_mixed, is_element)
        else:
            if sinks is not None:
                all_total += _sink_weight(sinks + members * SINKS_PITCH + query_heads, is_live, all_peak)
            result = narrowed(all_mixed * (1 / all_total)[:, None], out.dtype.element_ty)
            tl.store(
                out + (members * OUT_PITCH + query_heads * VALUE_SIZE)[:, None] + value_columns[None, :],
                result,
                is_element,
            )
    if WAITS_LATE:
        wait_for_previous(True)


@triton.jit
def join(
    out: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    PITCH: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
    WAITS_LATE: tl.constexpr,
    sinks: tl.tensor = None,
    SINKS_PITCH: tl.constexpr = 0,
) -> None:
    split, columns = tl.load(tiles + _SPLIT), tl.arange(0, COLUMNS)[None, :]
    end = tl.where(split > 0, tl.load(count) * QUERY_HEADS, 0)
    if WAITS_LATE:
        wait_for_previous(True)
    for first in range(tl.program_id(0) * LANES, end, tl.num_programs(0) * LANES):
        lanes = first + tl.arange(0, LANES)
        peak, total = tl.full([LANES], _LOWEST, tl.float32), tl.zeros([LANES], tl.float32)
        mixed, is_element = tl.zeros([LANES, COLUMNS], tl.float32), (lanes < end)[:, None] & (columns < SIZE)
        for part in tl.static_range(PARTS):
            results, is_part = lanes * PARTS + part, lanes < tl.where(part < split, end, 0)
            peak, total, mixed = _fold(
                peak,
                total,
                mixed,
                tl.load(scales + 2 * results, is_part, _LOWEST),
                tl.load(scales + 2 * results + 1, is_part, 0.0),
                tl.load(sums + results[:, None] * SIZE + columns, is_part[:, None] & (columns < SIZE), 0.0),
            )
        if sinks is not None:
            own_sinks = sinks + lanes // QUERY_HEADS * SINKS_PITCH + lanes % QUERY_HEADS
            total += _sink_weight(own_sinks, lanes < end, peak)
        heads = out + lanes // QUERY_HEADS * PITCH + lanes % QUERY_HEADS * SIZE
        tl.store(
            heads[:, None] + columns, narrowed(mixed * (1 / total)[:, None], out.dtype.element_ty), is_element
        )
