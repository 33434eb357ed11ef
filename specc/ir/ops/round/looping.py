"""Going on to the next round without the host."""

import torch
from torch import Tensor

from specc.ir.op import op
from specc.ir.ops.round.drafting import chains
from specc.runtime.artifact.tables import Outcome, Scored, SequenceField

LOOPED_ROUNDS = 8  # in one call. More would delay streamed text and new requests.


def entry_width(most_drafts: int) -> int:
    """Of one round in a log: how many tokens were committed, how many drafted, and then room for both."""
    return 2 + (most_drafts + 1) + most_drafts


def log_width(most_drafts: int) -> int:
    """A log starts with its number of rounds."""
    return 1 + LOOPED_ROUNDS * entry_width(most_drafts)


@op(lambda *types: types[:5], updates={i: i for i in range(5)})
def advance(
    rows: Tensor,
    tokens: Tensor,
    scored: Tensor,
    sequences: Tensor,
    log: Tensor,
    outcome: Tensor,
    committed: Tensor,
    drafts: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Logs the round, and lays out each sequence's anchor and drafts for the next.

    If any sequence has ended, the next round has no rows and no sequences.
    """
    spans, held, width = [], list[int](), entry_width(drafts.shape[1])
    for sequence, (own, fields) in enumerate(zip(sequences, outcome.tolist(), strict=True)):
        count, drafted, done = fields[Outcome.COUNT], fields[Outcome.DRAFTED], int(own[SequenceField.ROUND])
        entry = [count, drafted, *committed[sequence].tolist(), *drafts[sequence].tolist()]
        log[sequence, 1 + done * width :][:width] = torch.tensor(entry)
        log[sequence, 0] = own[SequenceField.ROUND] = done + 1
        own[SequenceField.FIRST_ROW] = own[SequenceField.FIRST_SCORED] = len(held)
        own[SequenceField.ROW_COUNT] = own[SequenceField.SCORED_COUNT] = drafted + 1
        own[SequenceField.TOKENS_LEFT] -= count
        own[SequenceField.ABSORBED] = fields[Outcome.ABSORBED]
        spans.append((sequence, fields[Outcome.ANCHOR], drafted + 1))
        held += [int(committed[sequence, count - 1]), *drafts[sequence, :drafted].tolist()]
    scored = torch.zeros(len(held), len(Scored), dtype=torch.int32)
    scored[:, Scored.ROW] = torch.arange(len(held))
    kept = slice(0 if (outcome[:, Outcome.DRAFT_STEPS] < 0).any() else None)
    return chains(spans)[kept], torch.tensor(held).int()[kept, None], scored[kept], sequences[kept], log
