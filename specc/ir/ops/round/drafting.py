"""Ops that lay out a drafter's rows.

A sequence that is not drafting has no rows, so a step that nobody takes costs nothing.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from specc.ir.op import RowBound, op
from specc.ir.ops.model.cache import branch_tokens
from specc.ir.ops.round.acceptance import path_to
from specc.ir.types import Type
from specc.runtime.artifact.tables import Outcome, Row

LONGEST_MATCH = 16


def _rows_type(extent: str, capacity: int) -> Type:
    return Type(extent, capacity, len(Row), "int32")


def chains(spans: Iterable[tuple[int, int, int]]) -> Tensor:
    """Rows for each (sequence, first position, count)."""
    rows: list[list[int]] = []
    for sequence, first, count in spans:
        for position in range(first, first + count):
            rows.append([sequence, position, position, len(rows) - 1 if position > first else -1])
    return torch.tensor(rows, dtype=torch.int32).view(-1, len(Row))


def _column(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32).view(-1, 1)


def _accepted_type(outcome: Type, rows: Type) -> tuple[Type, ...]:
    accepted = _rows_type("accepted", rows.capacity)
    return outcome, accepted, accepted.integers(1)


@op(_accepted_type, updates={0: 0}, row_bound=lambda *_: RowBound({"rows": 1}))
def accepted_rows(outcome: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows that the target has just read and kept, as chains, and where each was in `rows`."""
    spans, origins = [], []
    for sequence, fields in enumerate(outcome.tolist()):
        if fields[Outcome.DRAFT_STEPS] >= 0:
            path = path_to(rows, fields[Outcome.LAST_ROW])
            spans.append((sequence, fields[Outcome.ANCHOR] - len(path), len(path)))
            origins += path
            outcome[sequence, Outcome.ABSORBED] = fields[Outcome.ANCHOR]
    return outcome, chains(spans), _column(origins)


@op(
    lambda outcome, capacity: (outcome, _rows_type("unread", capacity)),
    updates={0: 0},
    row_bound=lambda *_: RowBound({"unread": 1}),
)
def unread_rows(outcome: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """The positions that the drafter has not seen, anchor included.

    A sequence whose backlog does not fit reads what it can and drafts nothing this round.
    """
    spans = []
    for sequence, fields in enumerate(outcome.tolist()):
        if fields[Outcome.DRAFT_STEPS] > 0:
            backlog = fields[Outcome.ANCHOR] + 1 - fields[Outcome.ABSORBED]
            count = min(backlog, capacity)
            capacity -= count
            spans.append((sequence, fields[Outcome.ABSORBED], count))
            outcome[sequence, Outcome.ABSORBED] += count
            if count < backlog:
                outcome[sequence, Outcome.DRAFT_STEPS] = 0
    return outcome, chains(spans)


def _block_type(
    outcome: Type, history: Type, pages: Type, most: int, spare: int, filler: int
) -> tuple[Type, ...]:
    rows = _rows_type(f"block{spare}", outcome.capacity * (most + spare))
    return rows, rows.integers(1)


def _drafts_wanted(fields: list[int]) -> int:
    return max(fields[Outcome.DRAFT_STEPS], 0) if fields[Outcome.COUNT] else 0


@op(_block_type, row_bound=lambda *given: RowBound({"drafts": 1, "sequences": given[-2]}, steps=1))
def block_rows(
    outcome: Tensor, history: Tensor, page_table: Tensor, most: int, spare: int, filler: int
) -> tuple[Tensor, Tensor]:
    """A row for each draft wanted and `spare` more, and their tokens: the anchor, then `filler`."""
    rows = chains(
        (sequence, fields[Outcome.ANCHOR], _drafts_wanted(fields) + spare)
        for sequence, fields in enumerate(outcome.tolist())
        if _drafts_wanted(fields)
    )
    tokens = [
        filler if parent >= 0 else int(branch_tokens(history, rows, page_table, row)[-1])
        for row, parent in enumerate(rows[:, Row.PARENT].tolist())
    ]
    return rows, _column(tokens)


@op(
    lambda accepted, outcome, most: _rows_type("extended", accepted.capacity + outcome.capacity * (most - 1)),
    row_bound=lambda *_: RowBound({"rows": 1, "drafts": 1}),
)
def extended_rows(accepted: Tensor, outcome: Tensor, most: int) -> Tensor:
    """Each chain of accepted rows, and then a row for each draft wanted after the first."""
    spans = []
    for sequence, first, _, _ in accepted[accepted[:, Row.PARENT] < 0].tolist():
        fields = outcome[sequence].tolist()
        spans.append((sequence, first, fields[Outcome.ANCHOR] - first + max(_drafts_wanted(fields) - 1, 0)))
    return chains(spans)


@op(lambda rows, offset: rows)
def shifted_rows(rows: Tensor, offset: int) -> Tensor:
    shifted = rows.clone()
    shifted[:, [Row.POSITION, Row.SLOT]] += offset
    return shifted


@op(lambda wanted, *_: wanted.integers(1))
def find_rows(wanted: Tensor, among: Tensor, offset: int) -> Tensor:
    """For each wanted row, the first of `among` that is `offset` positions later in its sequence, or -1."""
    numbers = {
        (sequence, position): i for i, (sequence, position, _, _) in [*enumerate(among.tolist())][::-1]
    }
    return _column(
        [numbers.get((row[Row.SEQUENCE], row[Row.POSITION] + offset), -1) for row in wanted.tolist()]
    )


def longest_match(text: list[int]) -> tuple[int, int]:
    """The length of the longest, then latest, earlier copy of the text's end, and the position after it."""
    longest, source = 0, len(text) - 1
    for end in reversed(range(len(text) - 1)):
        length = 0
        while length < min(LONGEST_MATCH, end + 1) and text[end - length] == text[-1 - length]:
            length += 1
        if length > longest:
            longest, source = length, end + 1
    return longest, source


@op(lambda history, rows, page_table: (rows.integers(1), rows.floats(1)))
def match_history(history: Tensor, rows: Tensor, page_table: Tensor) -> tuple[Tensor, Tensor]:
    """The token after the longest earlier copy of the text that ends at each row.

    The confidence is n / (n + 2) for a match of n tokens. With no match the row's token repeats.
    """
    tokens, confidences = [], []
    for row in range(len(rows)):
        text = branch_tokens(history, rows, page_table, row).tolist()
        longest, source = longest_match(text)
        tokens.append(text[source])
        confidences.append(longest / (longest + 2))
    return _column(tokens), torch.tensor(confidences).view(-1, 1)
