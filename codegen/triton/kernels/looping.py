"""Going on to the next round without the host. Reference: ops.advance.

Grid    one block, with a lane for each sequence
"""

import triton
import triton.language as tl

from specc.codegen.triton.kernels.bookkeeping import of_each, store_chains
from specc.runtime.artifact.tables import Outcome, SequenceField

_FIELDS = tl.constexpr(len(SequenceField))
_COUNT, _ANCHOR, _, _STEPS, _DRAFTED, _ABSORBED, _ = (tl.constexpr(int(each)) for each in Outcome)
_FIRST_ROW, _ROW_COUNT, _FIRST_SCORED, _SCORED_COUNT = (
    tl.constexpr(int(each)) for each in list(SequenceField)[:4]
)
_TOKENS_LEFT, _WAS_ABSORBED, _ROUND = (
    tl.constexpr(int(each))
    for each in (SequenceField.TOKENS_LEFT, SequenceField.ABSORBED, SequenceField.ROUND)
)


@triton.jit
def advance(
    rows: tl.tensor,
    row_count: tl.tensor,
    tokens: tl.tensor,
    scored: tl.tensor,
    scored_count: tl.tensor,
    sequences: tl.tensor,
    sequence_count: tl.tensor,
    is_live: tl.tensor,
    log: tl.tensor,
    outcome: tl.tensor,
    committed: tl.tensor,
    drafts: tl.tensor,
    DRAFTS: tl.constexpr,
    LOG_WIDTH: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lanes, places, live = (
        tl.arange(0, is_live.shape[0]),
        tl.arange(0, BLOCK)[None, :],
        tl.load(sequence_count),
    )
    own = sequences + lanes * _FIELDS
    count, drafted = of_each(outcome, is_live, _COUNT), of_each(outcome, is_live, _DRAFTED)
    absorbed, anchor = of_each(outcome, is_live, _ABSORBED), of_each(outcome, is_live, _ANCHOR)
    goes_on = 1 - tl.max((is_live & (of_each(outcome, is_live, _STEPS) < 0)).to(tl.int32))
    done, left = tl.load(own + _ROUND, is_live, 0), tl.load(own + _TOKENS_LEFT, is_live, 0)
    tl.debug_barrier()

    first = store_chains(rows, row_count, anchor, drafted + 1)
    entry, kept = log + lanes * LOG_WIDTH + 1 + done * ENTRY_WIDTH, committed + lanes * (DRAFTS + 1)
    is_kept, is_draft = places < count[:, None], places < drafted[:, None]
    held = tl.load(drafts + lanes[:, None] * DRAFTS + places, is_draft, 0)
    tl.store(entry, count, is_live)
    tl.store(entry + 1, drafted, is_live)
    tl.store(entry[:, None] + 2 + places, tl.load(kept[:, None] + places, is_kept, 0), is_kept)
    tl.store(entry[:, None] + 3 + DRAFTS + places, held, is_draft)
    tl.store(log + lanes * LOG_WIDTH, done + 1, is_live)

    row, is_row = first[:, None] + places, places <= drafted[:, None]
    tl.store(tokens + first, tl.load(kept + count - 1, is_live, 0), is_live)
    tl.store(tokens + row + 1, held, is_draft)
    tl.store(scored + 2 * row, row, is_row)
    tl.store(scored + 2 * row + 1, 0, is_row)
    tl.store(own + _FIRST_ROW, first, is_live)
    tl.store(own + _FIRST_SCORED, first, is_live)
    tl.store(own + _ROW_COUNT, drafted + 1, is_live)
    tl.store(own + _SCORED_COUNT, drafted + 1, is_live)
    tl.store(own + _TOKENS_LEFT, left - count, is_live)
    tl.store(own + _WAS_ABSORBED, absorbed, is_live)
    tl.store(own + _ROUND, done + 1, is_live)
    tl.debug_barrier()
    tl.store(row_count, tl.sum(drafted + 1) * goes_on)
    tl.store(scored_count, tl.sum(drafted + 1) * goes_on)
    tl.store(sequence_count, live * goes_on)
