"""Ops that lay out a drafter's rows.

A sequence that is not drafting has no rows, so a step that nobody takes costs nothing.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from specc.ir.descriptions import Description
from specc.ir.op import RowBound, op
from specc.ir.ops.model.cache import branch_tokens, places
from specc.ir.ops.round.acceptance import path_to
from specc.ir.types import Type
from specc.runtime.artifact.tables import Outcome, Row

LONGEST_MATCH = 16


@dataclass(frozen=True)
class Span(Description):
    """Some positions of a sequence, which end `extra` past those that lie before the anchor.

    They start at its first "accepted" row of this round, at the first position that is "unread" by the
    drafter, or at the "anchor". If `drafts` is not 0, there is one more for each draft wanted, of at most
    that many. Positions after the anchor hold the token `filler`.
    """

    start: Literal["accepted", "unread", "anchor"]
    extra: int = 0
    drafts: int = 0
    filler: int = 0

    @property
    def extent(self) -> str:
        if self.start == "anchor":
            return f"block{self.extra}"
        return "extended" if self.drafts else self.start

    @property
    def row_bound(self) -> RowBound:
        drafts = {"drafts": 1} if self.drafts else {}
        if self.start == "anchor":
            return RowBound(drafts | {"sequences": self.extra}, steps=1)
        return RowBound({"rows" if self.start == "accepted" else "unread": 1} | drafts)

    def capacity(self, rows: int, sequences: int) -> int:
        """Room for a round that verifies that many rows of that many sequences."""
        return (0 if self.start == "anchor" else rows) + sequences * (self.drafts + self.extra)


def chains(spans: Iterable[tuple[int, int, int]]) -> Tensor:
    """Rows for each (sequence, first position, count)."""
    rows: list[list[int]] = []
    for sequence, first, count in spans:
        for position in range(first, first + count):
            rows.append([sequence, position, position, len(rows) - 1 if position > first else -1])
    return torch.tensor(rows, dtype=torch.int32).view(-1, len(Row))


def _column(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32).view(-1, 1)


def _chain_type(
    outcome: Type, rows: Type, history: Type, page_table: Type, span: Span, capacity: int
) -> tuple[Type, ...]:
    laid_out = Type(span.extent, capacity, len(Row), "int32")
    return outcome, laid_out, laid_out.integers(1)


@op(_chain_type, updates={0: 0}, row_bound=lambda *arguments: arguments[-2].row_bound)
def chain_rows(
    outcome: Tensor, rows: Tensor, history: Tensor, page_table: Tensor, span: Span, capacity: int
) -> tuple[Tensor, Tensor, Tensor]:
    """A chain over the span of each sequence that has one, and each new row's input.

    From the accepted rows on, that is its place in the verified `rows`, or -1. Otherwise it is its token.
    A span with no drafts counts as absorbed. If it does not fit, it is cut, and its sequence drafts nothing.
    """
    spans, inputs = list[tuple[int, int, int]](), list[int]()
    for sequence, fields in enumerate(outcome.tolist()):
        anchor, steps = fields[Outcome.ANCHOR], fields[Outcome.DRAFT_STEPS]
        wanted = max(steps, 0) if fields[Outcome.COUNT] else 0
        if not {"accepted": steps >= 0, "unread": steps > 0, "anchor": wanted > 0}[span.start]:
            continue
        if span.start == "accepted":
            known, rest = path_to(rows, fields[Outcome.LAST_ROW]), -1
            first = anchor - len(known)
        else:
            first = fields[Outcome.ABSORBED] if span.start == "unread" else anchor
            slots = places(page_table, sequence, torch.arange(first, anchor + 1))
            known, rest = history.view(-1)[slots].tolist(), span.filler
        whole = anchor - first + max(min(wanted, span.drafts) + span.extra, 0)
        count = min(whole, capacity - len(inputs))
        spans.append((sequence, first, count))
        inputs += (known + [rest] * count)[:count]
        if not span.drafts:
            outcome[sequence, Outcome.ABSORBED] = first + count
            if count < whole:
                outcome[sequence, Outcome.DRAFT_STEPS] = 0
    return outcome, chains(spans), _column(inputs)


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
