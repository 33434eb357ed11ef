"""Accepting drafts and laying out a drafter's rows. References: ops.acceptance, ops.drafting.

Grid    one block, with a lane for each sequence, unless a kernel takes a row or a sequence
"""

import triton
import triton.language as tl

from specc.codegen.triton.kernels.common import (
    PARENT,
    POSITION,
    ROW_WIDTH,
    SEQUENCE,
    SLOT,
    field,
    places,
)
from specc.ir.fields import MAX_END_IDS, Outcome, Sequence
from specc.ir.ops.drafting import LONGEST_MATCH
from specc.ir.signature import MAX_SEQUENCES

_SEQUENCES, _FIELDS, _ENDS = (
    tl.constexpr(MAX_SEQUENCES),
    tl.constexpr(len(Sequence)),
    tl.constexpr(MAX_END_IDS),
)
_OUTCOME = tl.constexpr(len(Outcome))
_COUNT, _ANCHOR, _LAST_ROW, _STEPS, _DRAFTED, _ABSORBED, _PROPOSED = (
    tl.constexpr(int(each)) for each in Outcome
)
_FIRST_ROW, _ROW_COUNT, _FIRST_SCORED, _SCORED_COUNT, _NEXT_TOKEN = (
    tl.constexpr(int(each)) for each in list(Sequence)[:5]
)
_TOKENS_LEFT, _END_COUNT = tl.constexpr(Sequence.TOKENS_LEFT.value), tl.constexpr(Sequence.END_COUNT.value)
_ASKED_STEPS, _WAS_ABSORBED = tl.constexpr(Sequence.DRAFT_STEPS.value), tl.constexpr(Sequence.ABSORBED.value)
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
    MOST_ROWS: tl.constexpr,
) -> None:
    """For one sequence."""
    end = tl.load(own + _FIRST_ROW) + tl.load(own + _ROW_COUNT)
    anchor, others = end - tl.load(own + _SCORED_COUNT), tl.arange(0, MOST_ROWS)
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
def of_each(outcome: tl.tensor, sequences: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """-1 in the lanes that have no sequence."""
    lanes = tl.arange(0, _SEQUENCES)
    return tl.load(outcome + lanes * _OUTCOME + FIELD, lanes < tl.load(sequences), -1)


@triton.jit
def _set_each(outcome: tl.tensor, values: tl.tensor, mask: tl.tensor, FIELD: tl.constexpr) -> None:
    tl.debug_barrier()
    tl.store(outcome + tl.arange(0, _SEQUENCES) * _OUTCOME + FIELD, values, mask)


@triton.jit
def drafts_wanted(outcome: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    return tl.where(
        of_each(outcome, sequences, _COUNT) > 0, tl.maximum(of_each(outcome, sequences, _STEPS), 0), 0
    )


@triton.jit
def store_chains(rows: tl.tensor, count: tl.tensor, firsts: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    """A chain for each sequence. Returns the row at which each starts."""
    starts = tl.cumsum(lengths, 0) - lengths
    for base in range(0, tl.max(lengths), 16):
        steps = base + tl.arange(0, 16)[None, :]
        row, mask = starts[:, None] + steps, steps < lengths[:, None]
        tl.store(rows + row * ROW_WIDTH + SEQUENCE, tl.arange(0, _SEQUENCES)[:, None], mask)
        tl.store(rows + row * ROW_WIDTH + POSITION, firsts[:, None] + steps, mask)
        tl.store(rows + row * ROW_WIDTH + SLOT, firsts[:, None] + steps, mask)
        tl.store(rows + row * ROW_WIDTH + PARENT, tl.where(steps > 0, row - 1, -1), mask)
    tl.store(count, tl.sum(lengths))
    return starts


@triton.jit
def _parent(rows: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(rows + row * ROW_WIDTH + PARENT, row >= 0, -1)


@triton.jit
def _ancestors(rows: tl.tensor, row: tl.tensor, MISPLACED_ONLY: tl.constexpr) -> tl.tensor:
    """How many rows of the table lead to each row, itself included."""
    lengths = row * 0
    while tl.max(row) >= 0:
        counts = row >= 0
        if MISPLACED_ONLY:
            counts &= field(rows, tl.maximum(row, 0), SLOT) != field(rows, tl.maximum(row, 0), POSITION)
        lengths += counts.to(tl.int32)
        row = _parent(rows, tl.where(counts, row, -1))
    return lengths


@triton.jit
def misplaced_rows(
    moves: tl.tensor, count: tl.tensor, rows: tl.tensor, outcome: tl.tensor, sequences: tl.tensor
) -> None:
    row = of_each(outcome, sequences, _LAST_ROW)
    lengths = _ancestors(rows, row, True)
    ends = tl.cumsum(lengths, 0)
    for back in range(tl.max(lengths)):
        move, mask = moves + 3 * (ends - 1 - back), back < lengths
        tl.store(move, tl.arange(0, _SEQUENCES), mask)
        tl.store(move + 1, field(rows, tl.maximum(row, 0), SLOT), mask)
        tl.store(move + 2, field(rows, tl.maximum(row, 0), POSITION), mask)
        row = _parent(rows, row)
    tl.store(count, tl.sum(lengths))


@triton.jit
def accepted_rows(
    accepted: tl.tensor,
    count: tl.tensor,
    origins: tl.tensor,
    outcome: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
) -> None:
    is_drafting, anchors = of_each(outcome, sequences, _STEPS) >= 0, of_each(outcome, sequences, _ANCHOR)
    row = tl.where(is_drafting, of_each(outcome, sequences, _LAST_ROW), -1)
    lengths = _ancestors(rows, row, False)
    ends = store_chains(accepted, count, anchors - lengths, lengths) + lengths
    for back in range(tl.max(lengths)):
        tl.store(origins + ends - 1 - back, row, back < lengths)
        row = _parent(rows, row)
    _set_each(outcome, anchors, is_drafting, _ABSORBED)


@triton.jit
def unread_rows(
    rows: tl.tensor, count: tl.tensor, outcome: tl.tensor, sequences: tl.tensor, MOST: tl.constexpr
) -> None:
    is_drafting, absorbed = of_each(outcome, sequences, _STEPS) > 0, of_each(outcome, sequences, _ABSORBED)
    backlogs = tl.where(is_drafting, of_each(outcome, sequences, _ANCHOR) + 1 - absorbed, 0)
    ends = tl.cumsum(backlogs, 0)
    lengths = tl.minimum(ends, MOST) - tl.minimum(ends - backlogs, MOST)
    store_chains(rows, count, absorbed, lengths)
    _set_each(outcome, absorbed + lengths, is_drafting, _ABSORBED)
    _set_each(outcome, lengths * 0, lengths < backlogs, _STEPS)


@triton.jit
def block_rows(
    rows: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    outcome: tl.tensor,
    sequences: tl.tensor,
    history: tl.tensor,
    page_table: tl.tensor,
    PAGES: tl.constexpr,
    SPARE: tl.constexpr,
    FILLER: tl.constexpr,
    LONGEST: tl.constexpr,
) -> None:
    wanted, anchors = drafts_wanted(outcome, sequences), of_each(outcome, sequences, _ANCHOR)
    lengths, steps = tl.where(wanted > 0, wanted + SPARE, 0), tl.arange(0, LONGEST)[None, :]
    starts = store_chains(rows, count, anchors, lengths)
    newest = tl.load(
        history + places(page_table + tl.arange(0, _SEQUENCES) * PAGES, anchors, wanted > 0), wanted > 0, 0
    )
    tl.store(
        tokens + starts[:, None] + steps,
        tl.where(steps == 0, newest[:, None], FILLER),
        steps < lengths[:, None],
    )


@triton.jit
def extended_rows(
    rows: tl.tensor,
    count: tl.tensor,
    accepted: tl.tensor,
    accepted_count: tl.tensor,
    outcome: tl.tensor,
    sequences: tl.tensor,
) -> None:
    lengths = tl.zeros([_SEQUENCES], tl.int32)
    for base in range(0, tl.load(accepted_count), 32):
        row = base + tl.arange(0, 32)
        owners = tl.load(accepted + row * ROW_WIDTH + SEQUENCE, row < tl.load(accepted_count), -1)
        lengths += tl.sum((owners[None, :] == tl.arange(0, _SEQUENCES)[:, None]).to(tl.int32), 1)
    firsts = of_each(outcome, sequences, _ANCHOR) - lengths
    store_chains(rows, count, firsts, lengths + tl.maximum(drafts_wanted(outcome, sequences) - 1, 0))


@triton.jit
def find_row(
    wanted: tl.tensor,
    row: tl.tensor,
    among: tl.tensor,
    count: tl.tensor,
    OFFSET: tl.constexpr,
    MOST: tl.constexpr,
) -> tl.tensor:
    others = tl.arange(0, MOST)
    mask = others < tl.load(count)
    is_it = tl.load(among + others * ROW_WIDTH + SEQUENCE, mask, -1) == field(wanted, row, SEQUENCE)
    is_it &= tl.load(among + others * ROW_WIDTH + POSITION, mask, -1) == field(wanted, row, POSITION) + OFFSET
    first = tl.min(tl.where(is_it, others, MOST))
    return tl.where(first < MOST, first, -1)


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
