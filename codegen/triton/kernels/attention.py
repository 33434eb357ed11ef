"""Paged grouped-query attention. Reference: ops.attention.

Grid    rows, key heads, parts. The first row of a tile works for the rows of a chain after it; a row off
        the trunk works alone, and gathers its ancestors into the places of their positions
Bits    chunk `c` of the positions always falls to part `c % PARTS`, and parts are joined in order
"""

import triton
import triton.language as tl

from specc.codegen.triton.kernels.common import (
    HIDDEN,
    POSITION,
    ROW_WIDTH,
    SEQUENCE,
    SLOT,
    branch_slots,
    dot,
    field,
    places,
    tanh,
)

_LOWEST = tl.constexpr(-1e30)  # finite, so that a chunk with nothing visible changes nothing


@triton.jit
def attend(
    sums: tl.tensor,
    scales: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    row: tl.tensor,
    page_table: tl.tensor,
    PITCH: tl.constexpr,
    PAGES: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ANCHORED: tl.constexpr,
    MOST_ROWS: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    head, part, sequence = tl.program_id(1), tl.program_id(2), field(rows, row, SEQUENCE)
    others = tl.arange(0, MOST_ROWS)
    is_sibling = tl.load(rows + others * ROW_WIDTH + SEQUENCE, others < tl.load(count), -1) == sequence
    first, last = tl.min(tl.where(is_sibling, others, MOST_ROWS)), tl.max(tl.where(is_sibling, others, 0))
    if (field(rows, row, SLOT) != field(rows, row, POSITION)) | ((row - first) % (TILE // GROUP) == 0):
        lanes, columns = tl.arange(0, TILE), tl.arange(0, COLUMNS)
        members, query_heads = tl.minimum(row + lanes // GROUP, last), head * GROUP + lanes % GROUP
        positions = field(rows, members, POSITION)
        is_live = (lanes < TILE // GROUP * GROUP) & (row + lanes // GROUP <= last)
        is_live &= (members == row) | (field(rows, members, SLOT) == positions)
        starts, ends = positions * 0, positions + 1
        if not CAUSAL:
            ends = starts + field(rows, last, POSITION) + 1
        if WINDOW > 0 and ANCHORED:
            starts += tl.maximum(field(rows, first, POSITION) - WINDOW, 0)
        elif WINDOW > 0:
            starts, ends = tl.maximum(positions - WINDOW + 1, 0), tl.minimum(ends, positions + WINDOW)
        end, first_chunk = (
            tl.max(tl.where(is_live, ends, 0)),
            tl.min(tl.where(is_live, starts, 1 << 30)) // CHUNK,
        )

        is_element = is_live[:, None] & (columns < SIZE)[None, :]
        query = tl.load(
            queries + (members * PITCH + query_heads * SIZE)[:, None] + columns[None, :], is_element, 0.0
        )
        peak, total = tl.full([TILE], _LOWEST, tl.float32), tl.zeros([TILE], tl.float32)
        mixed = tl.zeros([TILE, COLUMNS], tl.float32)
        first_chunk += (part + PARTS - first_chunk % PARTS) % PARTS
        for start in range(first_chunk * CHUNK, end, PARTS * CHUNK):
            at = start + tl.arange(0, CHUNK)
            slots = places(page_table + sequence * PAGES, branch_slots(rows, row, at), at < end)
            entries = cache + (slots * 2 * HEADS + head)[:, None] * SIZE + columns[None, :]
            is_entry = (at < end)[:, None] & (columns < SIZE)[None, :]
            scores = (
                dot(query, tl.trans(tl.load(entries, is_entry, 0.0)), tl.zeros([TILE, CHUNK], tl.float32))
                * SCALE
            )
            if SOFTCAP > 0:
                scores = tanh(scores / SOFTCAP) * SOFTCAP
            scores = tl.where(
                (at[None, :] >= starts[:, None]) & (at[None, :] < ends[:, None]), scores, HIDDEN
            )
            higher = tl.maximum(peak, tl.max(scores, 1))
            fading, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
            peak, total = higher, total * fading + tl.sum(weights, 1)
            mixed = dot(weights, tl.load(entries + HEADS * SIZE, is_entry, 0.0), mixed * fading[:, None])

        results = (members * HEADS * GROUP + query_heads) * PARTS + part
        tl.store(scales + 2 * results, peak, is_live)
        tl.store(scales + 2 * results + 1, total, is_live)
        tl.store(sums + results[:, None] * SIZE + columns[None, :], mixed, is_element & (total > 0)[:, None])


@triton.jit
def join(
    out: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    head, columns = tl.program_id(1), tl.arange(0, COLUMNS)
    parts = (row * tl.num_programs(1) + head) * PARTS + tl.arange(0, PARTS)
    peaks, totals = tl.load(scales + 2 * parts), tl.load(scales + 2 * parts + 1)
    weights = tl.exp(peaks - tl.max(peaks))
    mixed = tl.load(
        sums + parts[:, None] * SIZE + columns[None, :],
        (totals > 0)[:, None] & (columns < SIZE)[None, :],
        0.0,
    )
    tl.store(
        out + head * SIZE + columns,
        tl.sum(mixed * weights[:, None], 0) / tl.sum(totals * weights),
        columns < SIZE,
    )
