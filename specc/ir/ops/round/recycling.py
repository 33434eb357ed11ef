"""The draft table: what the target found likely after the last one, two and three tokens of a text.

Verification computes that at every row, the rejected ones too (Token Recycling, Luo et al., 2408.08696).
Each order has its own part of the table, in which a context hashes to one entry.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from specc.ir.op import op, same_as_first
from specc.ir.ops.model.cache import places
from specc.ir.ops.round.acceptance import path_to
from specc.runtime.artifact.tables import CANDIDATES, ENTRY_WIDTH, Entry, Row, Scored, SequenceField

ORDER_ODDS = 0.1, 0.25, 0.7  # of a token that one row was sure of, by the length of its context
ORDERS = len(ORDER_ODDS)
HASH_FACTOR, KEY_BITS = 0x4F1BBCDD, 31  # the golden ratio
SHARPNESS = 1.5  # on the logits: the best token is picked more often than its probability says
WHOLE, MOST_ROWS = 256, 32  # the weight that a row gives out, and the rows at which an entry is halved
# A token is that much likelier if it is among the text's last. Ids are compared modulo `MARKS`.
RECENT_ODDS, RECENT, MARKS = 3.5, 256, 8192


def entries_for(vocabulary: int) -> int:
    """Of each order."""
    return min(1 << (16 * vocabulary).bit_length(), 1 << 17)


@op(lambda logits, *_: (logits.integers(CANDIDATES), logits.floats(CANDIDATES)))
def likeliest_tokens(
    logits: Tensor, scored: Tensor, rows: Tensor, sequences: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's best tokens, and their shares of 1. A kernel may break ties in any fixed way.

    Both are 0 if its sequence does not teach the table, or if its logits are not finite.
    """
    tokens, shares = (
        torch.zeros(len(logits), CANDIDATES, dtype=torch.int32),
        torch.zeros(len(logits), CANDIDATES),
    )
    for i, row in enumerate(scored[:, Scored.ROW].tolist()):
        if sequences[int(rows[row, Row.SEQUENCE]), SequenceField.TEACHES] and logits[i].max().isfinite():
            best, ids = logits[i].topk(min(CANDIDATES, int((logits[i] > -math.inf).sum())))
            tokens[i, : len(ids)], shares[i, : len(ids)] = ids, ((best - best[0]) * SHARPNESS).softmax(0)
    return tokens, shares


@op(same_as_first, updates={0: 0})
def recycle(
    table: Tensor,
    likeliest: Tensor,
    shares: Tensor,
    scored: Tensor,
    rows: Tensor,
    tokens: Tensor,
    history: Tensor,
    page_table: Tensor,
) -> Tensor:
    """Adds each row's shares to the entries of its contexts, a row after the other.

    An entry that is full, or holds another context, is halved first. The other gives way at a count of 0.
    A token that the entry lacks replaces the lightest, if it is heavier.
    """
    for i in shares[:, 0].nonzero().flatten().tolist():
        path = path_to(rows, int(scored[i, Scored.ROW]))
        # The history no longer has the rejected rows' tokens.
        sequence, first = rows[path[0], [Row.SEQUENCE, Row.POSITION]].tolist()
        earlier = history.view(-1)[places(page_table, sequence, torch.arange(max(first - ORDERS, 0), first))]
        for key, entry in _entries(table, earlier.tolist() + tokens[path, 0].tolist()):
            held, weights = entry[Entry.TOKENS : Entry.WEIGHTS], entry[Entry.WEIGHTS :]
            if entry[Entry.KEY] != key or entry[Entry.COUNT] >= MOST_ROWS:
                entry[Entry.COUNT] //= 2
                weights //= 2
            if not entry[Entry.COUNT]:
                entry[:], entry[Entry.KEY] = 0, key
            if entry[Entry.KEY] != key:
                continue
            entry[Entry.COUNT] += 1
            for token, weight in zip(likeliest[i].tolist(), (shares[i] * WHOLE).int().tolist(), strict=True):
                if token in (known := held.tolist()):
                    weights[known.index(token)] += weight
                elif weight > weights[lightest := weights.argmin()]:
                    held[lightest], weights[lightest] = token, weight
    return table


def recalled(table: Tensor, text: list[int], path: list[int]) -> Iterator[tuple[int, float]]:
    """Tokens that may follow the text and then the drafts in `path`, and odds that add up over repeats."""
    marks = {each % MARKS for each in text[-RECENT:]}
    for odds, (key, entry) in zip(ORDER_ODDS, _entries(table, text[-ORDERS:] + path), strict=True):
        fields = entry.tolist()
        if fields[Entry.KEY] == key and (count := fields[Entry.COUNT]):
            for token, weight in zip(
                fields[Entry.TOKENS : Entry.WEIGHTS], fields[Entry.WEIGHTS :], strict=True
            ):
                boost = RECENT_ODDS if token % MARKS in marks else 1
                yield token, odds / WHOLE * weight / math.sqrt(count) * boost


def _entries(table: Tensor, text: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
    """For each order, the key of the text's end and where it belongs. Before its start, a text has -1."""
    key = 0
    for part, token in zip(table.view(ORDERS, -1, ENTRY_WIDTH), [*text[::-1], *[-1] * ORDERS], strict=False):
        key = (key + token + 1) * HASH_FACTOR % 2**KEY_BITS
        yield key, part[key * len(part) >> KEY_BITS]
