"""Ops on paged state: the key-value caches and the history of token ids."""

import torch
from torch import Tensor

from specc.ir.op import op, same_as_first
from specc.ir.types import PAGE_SIZE
from specc.runtime.artifact.tables import Row


def places(page_table: Tensor, sequence: Tensor | int, slots: Tensor) -> Tensor:
    """Where slots lie in state that is viewed as one row a slot."""
    return page_table[sequence, slots.long() // PAGE_SIZE].long() * PAGE_SIZE + slots % PAGE_SIZE


def ancestor_slots(rows: Tensor, row: int) -> Tensor:
    """The slots of positions 0 up to the row's own, along its branch."""
    branch, length = list[int](), int(rows[row, Row.POSITION]) + 1
    while row >= 0 and rows[row, Row.SLOT] != rows[row, Row.POSITION]:
        branch.insert(0, int(rows[row, Row.SLOT]))
        row = int(rows[row, Row.PARENT])
    return torch.tensor([*range(length - len(branch)), *branch])


def branch_tokens(history: Tensor, rows: Tensor, page_table: Tensor, row: int) -> Tensor:
    return history.view(-1)[places(page_table, int(rows[row, Row.SEQUENCE]), ancestor_slots(rows, row))]


def _by_slot(state: Tensor) -> Tensor:
    return state.view(len(state) * PAGE_SIZE, -1)


def _row_places(rows: Tensor, page_table: Tensor, offset: int = 0) -> Tensor:
    return places(page_table, rows[:, Row.SEQUENCE].long(), rows[:, Row.SLOT] + offset)


@op(same_as_first, updates={0: 0})
def write_cache(
    cache: Tensor, keys: Tensor, values: Tensor, rows: Tensor, page_table: Tensor, heads: int
) -> Tensor:
    _by_slot(cache)[_row_places(rows, page_table)] = torch.cat([keys, values], 1).to(cache.dtype)
    return cache


@op(same_as_first)
def attention(
    queries: Tensor,
    cache: Tensor,
    rows: Tensor,
    page_table: Tensor,
    heads: int,
    scale: float,
    window: int,
    causal: bool,
    softcap: float,
    anchored: bool,
) -> Tensor:
    """Grouped-query attention over a cache of `heads` heads that already holds these rows.

    A row sees its ancestors and itself; if not `causal`, its sequence's later rows too, which
    must be a chain. With a `window`, only keys fewer than that many positions away count; if
    it is `anchored`, those of the rows and of that many positions before the sequence's first row.
    """
    entries = _by_slot(cache).unflatten(1, (2, heads, -1))
    result = torch.empty(queries.shape)
    for row, (sequence, position, _, _) in enumerate(rows.tolist()):
        first, last = (rows[:, Row.SEQUENCE] == sequence).nonzero()[[0, -1], 0].tolist()
        slots = ancestor_slots(rows, row if causal else last)
        if window and anchored:
            slots = slots[max(int(rows[first, Row.POSITION]) - window, 0) :]
        elif window:
            slots = slots[max(position - window + 1, 0) : position + window]
        keys, values = entries[places(page_table, sequence, slots)].float().unbind(1)
        scores = torch.einsum("hgd,thd->hgt", queries[row].view(heads, -1, keys.shape[-1]), keys) * scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        result[row] = torch.einsum("hgt,thd->hgd", scores.softmax(-1), values).flatten()
    return result


@op(same_as_first, updates={0: 0})
def move_entries(cache: Tensor, moves: Tensor, page_table: Tensor, heads: int) -> Tensor:
    sequence, source, destination = moves.long().unbind(1)
    entries = _by_slot(cache)
    entries[places(page_table, sequence, destination)] = entries[places(page_table, sequence, source)]
    return cache


@op(same_as_first, updates={0: 0})
def record(history: Tensor, tokens: Tensor, rows: Tensor, page_table: Tensor, offset: int) -> Tensor:
    """Writes each token `offset` slots after its row's."""
    history.view(-1)[_row_places(rows, page_table, offset)] = tokens[:, 0]
    return history


@op(lambda history, rows, *_: rows.integers(1))
def read_history(history: Tensor, rows: Tensor, page_table: Tensor, offset: int) -> Tensor:
    return _by_slot(history)[_row_places(rows, page_table, offset)]
