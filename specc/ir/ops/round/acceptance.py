"""Following the drafts that equal the target's picks."""

import torch
from torch import Tensor

from specc.ir.op import RowBound, op
from specc.ir.ops.model.cache import places
from specc.ir.types import Type
from specc.runtime.artifact.tables import NO_TOKEN, Move, Outcome, Row, SequenceField


def _accept_type(
    history: Type, picks: Type, tokens: Type, rows: Type, pages: Type, sequences: Type, ends: Type, most: int
) -> tuple[Type, ...]:
    return history, sequences.integers(len(Outcome)), sequences.integers(most), sequences.integers(most)


@op(_accept_type, updates={0: 0})
def accept(
    history: Tensor,
    picks: Tensor,
    tokens: Tensor,
    rows: Tensor,
    page_table: Tensor,
    sequences: Tensor,
    end_ids: Tensor,
    most: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Commits the anchor's pick, and goes on at the first child that holds the same token.

    Stops at an end id, at `NO_TOKEN`, at the tokens left, or at `most` tokens. Returns the history with the
    committed tokens, the outcome, those tokens, and the scored row that each came from.
    """
    outcome = torch.zeros(len(sequences), len(Outcome), dtype=torch.int32)
    committed, sources = torch.zeros(2, len(sequences), most, dtype=torch.int32)
    for sequence, fields in enumerate(sequences.tolist()):
        end = fields[SequenceField.FIRST_ROW] + fields[SequenceField.ROW_COUNT]
        anchor = end - fields[SequenceField.SCORED_COUNT]
        row, token = min(anchor, end - 1), fields[SequenceField.NEXT_TOKEN]
        count, ended = 0, False
        while True:
            if anchor < end:
                sources[sequence, count] = source = fields[SequenceField.FIRST_SCORED] + row - anchor
                committed[sequence, count] = token = int(picks[source])
                count += 1
                ended = count >= fields[SequenceField.TOKENS_LEFT] or token == NO_TOKEN
                ended |= token in end_ids[sequence, : fields[SequenceField.END_COUNT]].tolist()
            history.view(-1)[places(page_table, sequence, rows[row, Row.POSITION] + 1)] = token
            children = [r for r in range(row + 1, end) if rows[r, Row.PARENT] == row and tokens[r] == token]
            if ended or count == most or not children:
                break
            row = children[0]
        outcome[sequence, Outcome.COUNT] = count
        outcome[sequence, Outcome.ANCHOR] = int(rows[row, Row.POSITION]) + 1
        outcome[sequence, Outcome.LAST_ROW] = row
        outcome[sequence, Outcome.DRAFT_STEPS] = -1 if ended else fields[SequenceField.DRAFT_STEPS]
        # The drafter has read only the trunk.
        trunk = [each for each in path_to(rows, row) if rows[each, Row.SLOT] == rows[each, Row.POSITION]][-1]
        outcome[sequence, Outcome.ABSORBED] = min(
            fields[SequenceField.ABSORBED], int(rows[trunk, Row.POSITION]) + 1
        )
    return history, outcome, committed, sources


def path_to(rows: Tensor, row: int) -> list[int]:
    """The row and its ancestors in the table, oldest first."""
    path = []
    while row >= 0:
        path.append(row)
        row = int(rows[row, Row.PARENT])
    return path[::-1]


@op(
    lambda rows, outcome: Type("moves", rows.capacity, len(Move), "int32"),
    row_bound=lambda *_: RowBound({"tree_rows": 1}),
)
def misplaced_rows(rows: Tensor, outcome: Tensor) -> Tensor:
    """Accepted rows whose slot is not their position, oldest first. A chain has none."""
    accepted = rows[[row for last in outcome[:, Outcome.LAST_ROW].tolist() for row in path_to(rows, last)]]
    misplaced = accepted[accepted[:, Row.SLOT] != accepted[:, Row.POSITION]]
    return misplaced[:, [Row.SEQUENCE, Row.SLOT, Row.POSITION]]
