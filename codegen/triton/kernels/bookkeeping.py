"""Accepting drafts and laying out a drafter's rows. References: ops.acceptance, ops.drafting.

Grid    one block, with a lane for each sequence, unless a kernel takes a row or a sequence.
        `live` says which lanes have a sequence
"""

import triton
import triton.language as tl

from specc.codegen.triton.kernels.common import (
    NO_TOKEN,
    PARENT,
    POSITION,
    ROW_WIDTH,
    SEQUENCE,
    SLOT,
    field,
    places,
)
from specc.ir.limits import MAX_DRAFTS
from specc.ir.ops.round.drafting import LONGEST_MATCH
from specc.runtime.artifact.tables import MAX_END_IDS, Outcome, SequenceField

_ENDS, _MOST_VERIFIED = tl.constexpr(MAX_END_IDS), tl.constexpr(MAX_DRAFTS + 1)
_OUTCOME = tl.constexpr(len(Outcome))
_COUNT, _ANCHOR, _LAST_ROW, _STEPS, _DRAFTED, _ABSORBED, _PROPOSED = (
    tl.constexpr(int(each)) for each in Outcome
)
_FIRST_ROW, _ROW_COUNT, _FIRST_SCORED, _SCORED_COUNT, _NEXT_TOKEN = (
    tl.constexpr(int(each)) for each in list(SequenceField)[:5]
)
_TOKENS_LEFT, _END_COUNT = (
    tl.constexpr(SequenceField.TOKENS_LEFT.value),
    tl.constexpr(SequenceField.END_COUNT.value),
)
_ASKED_STEPS, _WAS_ABSORBED = (
    tl.constexpr(SequenceField.DRAFT_STEPS.value),
    tl.constexpr(SequenceField.ABSORBED.value),
)
_LONGEST_MATCH = tl.constexpr(LONGEST_MATCH)


@triton.jit
def token_at(
    history: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    offset: tl.tensor,
    PAGES: tl.constexpr,
) -> tl.tensor:
    return history + places(
        page_table + field(rows, row, SEQUENCE) * PAGES, field(rows, row, SLOT) + offset, row >= 0
    )


@triton.jit
def accept(
    outcome: tl.tensor,
    committed: tl.tensor,
    sources: tl.tensor,
    history: tl.tensor,
    picks: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    pages: tl.tensor,
    own: tl.tensor,
    end_ids: tl.tensor,
    MOST: tl.constexpr,
) -> None:
    """For one sequence."""
    end = tl.load(own + _FIRST_ROW) + tl.load(own + _ROW_COUNT)
    anchor = end - tl.load(own + _SCORED_COUNT)
    others = anchor + tl.arange(0, _MOST_VERIFIED)
    parents = tl.load(rows + others * ROW_WIDTH + PARENT, others < end, -1)
    held = tl.load(tokens + others, others < end, -1)
    ends = tl.load(end_ids + tl.arange(0, _ENDS), tl.arange(0, _ENDS) < tl.load(own + _END_COUNT), -1)
    child, token = tl.minimum(anchor, end - 1), tl.load(own + _NEXT_TOKEN)
    # Triton 3.6 does not carry a name out of a loop if `row = child` rebinds it to the value that it had.
    row, trunk, count, ended = child * 0, child * 0, child * 0, child < 0
    while child < end:
        row = child
        trunk = tl.where(field(rows, row, SLOT) == field(rows, row, POSITION), row, trunk)
        if anchor < end:
            source = tl.load(own + _FIRST_SCORED) + row - anchor
            token = tl.load(picks + source)
            tl.store(sources + count, source)
            tl.store(committed + count, token)
            count += 1
            ended = (count >= tl.load(own + _TOKENS_LEFT)) | (tl.max((ends == token).to(tl.int32)) > 0)
            ended |= token == NO_TOKEN
        tl.store(history + places(pages, field(rows, row, POSITION) + 1, row >= 0), token)
        child = tl.min(tl.where((parents == row) & (held == token) & ~ended & (count < MOST), others, end))
    newest = field(rows, row, POSITION) + 1
    tl.store(outcome + _COUNT, count)
    tl.store(outcome + _ANCHOR, newest)
    tl.store(outcome + _LAST_ROW, row)
    tl.store(outcome + _STEPS, tl.where(ended, -1, tl.load(own + _ASKED_STEPS)))
    tl.store(outcome + _DRAFTED, 0)
    tl.store(outcome + _PROPOSED, 0)
    tl.store(outcome + _ABSORBED, tl.minimum(tl.load(own + _WAS_ABSORBED), field(rows, trunk, POSITION) + 1))


@triton.jit
def of_each(outcome: tl.tensor, live: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """-1 in the lanes that have no sequence."""
    return tl.load(outcome + tl.arange(0, live.shape[0]) * _OUTCOME + FIELD, live, -1)


@triton.jit
def _set_each(outcome: tl.tensor, values: tl.tensor, mask: tl.tensor, FIELD: tl.constexpr) -> None:
    tl.debug_barrier()
    tl.store(outcome + tl.arange(0, mask.shape[0]) * _OUTCOME + FIELD, values, mask)


@triton.jit
def drafts_wanted(outcome: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.where(of_each(outcome, live, _COUNT) > 0, tl.maximum(of_each(outcome, live, _STEPS), 0), 0)


@triton.jit
def store_chains(rows: tl.tensor, count: tl.tensor, firsts: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    """A chain for each sequence. Returns the row at which each starts."""
    starts = tl.cumsum(lengths, 0) - lengths
    for base in range(0, tl.max(lengths), 16):
        steps = base + tl.arange(0, 16)[None, :]
        row, mask = starts[:, None] + steps, steps < lengths[:, None]
        tl.store(rows + row * ROW_WIDTH + SEQUENCE, tl.arange(0, lengths.shape[0])[:, None], mask)
        tl.store(rows + row * ROW_WIDTH + POSITION, firsts[:, None] + steps, mask)
        tl.store(rows + row * ROW_WIDTH + SLOT, firsts[:, None] + steps, mask)
        tl.store(rows + row * ROW_WIDTH + PARENT, tl.where(steps > 0, row - 1, -1), mask)
    tl.store(count, tl.sum(lengths))
    return starts


@triton.jit
def _parent(rows: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(rows + row * ROW_WIDTH + PARENT, row >= 0, -1)


@triton.jit
def _branches(rows: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many misplaced rows lead to each row, itself included, and the row of the trunk that they leave."""
    lengths, is_misplaced = row * 0, row >= 0
    while tl.max(is_misplaced.to(tl.int32)) > 0:
        is_misplaced = field(rows, tl.maximum(row, 0), SLOT) != field(rows, tl.maximum(row, 0), POSITION)
        is_misplaced &= row >= 0
        lengths += is_misplaced.to(tl.int32)
        row = tl.where(is_misplaced, _parent(rows, row), row)
    return lengths, row


@triton.jit
def _first_rows(rows: tl.tensor, ends: tl.tensor) -> tl.tensor:
    """For each lane, the first row before its end that is not of an earlier sequence."""
    low, high = ends * 0, ends
    while tl.max(high - low) > 0:
        middle = (low + high) // 2
        is_before = tl.load(rows + middle * ROW_WIDTH + SEQUENCE, low < high, 1 << 30) < tl.arange(
            0, ends.shape[0]
        )
        low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
    return low


@triton.jit
def misplaced_rows(
    moves: tl.tensor, count: tl.tensor, rows: tl.tensor, outcome: tl.tensor, live: tl.tensor
) -> None:
    row = of_each(outcome, live, _LAST_ROW)
    lengths, _ = _branches(rows, row)
    ends = tl.cumsum(lengths, 0)
    for back in range(tl.max(lengths)):
        move, mask = moves + 3 * (ends - 1 - back), back < lengths
        tl.store(move, tl.arange(0, live.shape[0]), mask)
        tl.store(move + 1, field(rows, tl.maximum(row, 0), SLOT), mask)
        tl.store(move + 2, field(rows, tl.maximum(row, 0), POSITION), mask)
        row = _parent(rows, row)
    tl.store(count, tl.sum(lengths))


@triton.jit
def chain_rows(
    chains: tl.tensor,
    count: tl.tensor,
    inputs: tl.tensor,
    outcome: tl.tensor,
    live: tl.tensor,
    rows: tl.tensor,
    history: tl.tensor,
    page_table: tl.tensor,
    PAGES: tl.constexpr,
    CAPACITY: tl.constexpr,
    START: tl.constexpr,
    EXTRA: tl.constexpr,
    DRAFTS: tl.constexpr,
    FILLER: tl.constexpr,
) -> None:
    anchors, steps = of_each(outcome, live, _ANCHOR), of_each(outcome, live, _STEPS)
    wanted = drafts_wanted(outcome, live)
    if START == "accepted":
        # The trunk's rows are adjacent, so only a branch is walked.
        has_span = steps >= 0
        row = tl.where(has_span, of_each(outcome, live, _LAST_ROW), -1)
        branch, fork = _branches(rows, row)
        roots = _first_rows(rows, tl.maximum(fork, 0))
        trunk = fork + 1 - roots
        firsts = anchors - trunk - branch
    elif START == "unread":
        has_span, firsts = steps > 0, of_each(outcome, live, _ABSORBED)
    else:
        has_span, firsts = wanted > 0, anchors
    wholes = tl.where(has_span, anchors - firsts + tl.maximum(tl.minimum(wanted, DRAFTS) + EXTRA, 0), 0)
    ends = tl.cumsum(wholes, 0)
    lengths = tl.minimum(ends, CAPACITY) - tl.minimum(ends - wholes, CAPACITY)
    starts = store_chains(chains, count, firsts, lengths)

    for base in range(0, tl.max(lengths), 16):
        at = base + tl.arange(0, 16)[None, :]
        mask, positions = at < lengths[:, None], firsts[:, None] + at
        if START == "accepted":
            values = tl.where(at < trunk[:, None], roots[:, None] + at, -1)
            mask &= (at < trunk[:, None]) | (positions >= anchors[:, None])
        else:
            is_known = mask & (positions <= anchors[:, None])
            pages = page_table + tl.arange(0, live.shape[0])[:, None] * PAGES
            values = tl.load(history + places(pages, positions, is_known), is_known, FILLER)
        tl.store(inputs + starts[:, None] + at, values, mask)
    if START == "accepted":
        for back in range(tl.max(branch)):
            depth = trunk + branch - 1 - back
            tl.store(inputs + starts + depth, row, (back < branch) & (depth < lengths))
            row = _parent(rows, row)
    if DRAFTS == 0:
        _set_each(outcome, firsts + lengths, has_span, _ABSORBED)
        _set_each(outcome, lengths * 0, lengths < wholes, _STEPS)


@triton.jit
def find_row(
    wanted: tl.tensor,
    row: tl.tensor,
    among: tl.tensor,
    count: tl.tensor,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    total, sequence, position = (
        tl.load(count),
        field(wanted, row, SEQUENCE),
        field(wanted, row, POSITION) + OFFSET,
    )
    found = tl.zeros([BLOCK], tl.int32) + total
    for start in range(0, total, BLOCK):
        others = start + tl.arange(0, BLOCK)
        is_it = tl.load(among + others * ROW_WIDTH + SEQUENCE, others < total, -1) == sequence
        is_it &= tl.load(among + others * ROW_WIDTH + POSITION, others < total, -1) == position
        found = tl.minimum(found, tl.where(is_it, others, total))
    first = tl.min(found)
    return tl.where(first < total, first, -1)


@triton.jit
def _read(
    history: tl.tensor, pages: tl.tensor, at: tl.tensor, last: tl.tensor, slot: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.load(history + places(pages, tl.where(at == last, slot, at), mask), mask, -1)


@triton.jit
def longest_match(
    history: tl.tensor, pages: tl.tensor, last: tl.tensor, slot: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of a text that lies at its positions, but for the `last`, which is in `slot`."""
    best = last * 0  # a match's length above its end, so that the longest and then the latest is the largest
    for start in range(0, last, BLOCK):
        ends = start + tl.arange(0, BLOCK)
        lengths = ends * 0
        for back in range(tl.minimum(last, _LONGEST_MATCH)):
            is_open = (ends < last) & (ends >= back) & (lengths == back)
            wanted = _read(history, pages, last - back, last, slot, last >= 0)
            lengths += (_read(history, pages, ends - back, last, slot, is_open) == wanted).to(tl.int32)
        best = tl.maximum(best, tl.max(tl.where(lengths > 0, (lengths << 24) + ends, 0)))
    return best >> 24, tl.where(best > 0, (best & 0xFFFFFF) + 1, last)


@triton.jit
def match_history(
    token: tl.tensor,
    confidence: tl.tensor,
    history: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    page_table: tl.tensor,
    PAGES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pages, last = page_table + field(rows, row, SEQUENCE) * PAGES, field(rows, row, POSITION)
    length, source = longest_match(history, pages, last, field(rows, row, SLOT), BLOCK)
    tl.store(token, _read(history, pages, source, last, field(rows, row, SLOT), last >= 0))
    tl.store(confidence, length / (length + 2.0))
