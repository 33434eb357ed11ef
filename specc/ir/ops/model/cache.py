"""Ops on paged state: the key-value caches and the history of token ids."""

import torch
from torch import Tensor

from specc.ir.attention import Attention, KvHeads
from specc.ir.op import op, same_as_first
from specc.ir.types import PAGE_SIZE, Type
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


def keys_and_values(entries: Tensor, heads: KvHeads) -> tuple[Tensor, Tensor]:
    """A slot holds every head's key, then every head's value. Both results are `[slots, heads, width]`."""
    split = heads.count * heads.key_width
    return entries[:, :split].unflatten(1, (heads.count, -1)), entries[:, split:].unflatten(
        1, (heads.count, -1)
    )


def _row_places(rows: Tensor, page_table: Tensor, offset: int = 0) -> Tensor:
    return places(page_table, rows[:, Row.SEQUENCE].long(), rows[:, Row.SLOT] + offset)


@op(same_as_first, updates={0: 0})
def write_cache(
    cache: Tensor, keys: Tensor, values: Tensor, rows: Tensor, page_table: Tensor, heads: KvHeads
) -> Tensor:
    """A back end whose attention gives hidden slots a weight of 0 must store only finite values, as 0 x NaN
    is NaN. It stores 0 in place of any other, and NaN in that head's key, for the rows that see the slot.
    """
    _by_slot(cache)[_row_places(rows, page_table)] = torch.cat([keys, values], 1).to(cache.dtype)
    return cache


def _attention_type(queries: Type, cache: Type, rows: Type, page_table: Type, spec: Attention) -> Type:
    return queries.floats(queries.width // spec.heads.key_width * spec.heads.value_width)


@op(_attention_type)
def attention(queries: Tensor, cache: Tensor, rows: Tensor, page_table: Tensor, spec: Attention) -> Tensor:
    """The cache already holds these rows' keys and values."""
    heads, reach = spec.heads, spec.reach
    grouped = queries.unflatten(1, (heads.count, -1, heads.key_width))
    result = torch.empty(*grouped.shape[:3], heads.value_width)
    for row, (sequence, position, _, _) in enumerate(rows.tolist()):
        first, last = (rows[:, Row.SEQUENCE] == sequence).nonzero()[[0, -1], 0].tolist()
        slots = ancestor_slots(rows, row if reach.causal else last)
        if reach.window and reach.anchored:
            slots = slots[max(int(rows[first, Row.POSITION]) - reach.window, 0) :]
        elif reach.window:
            slots = slots[max(position - reach.window + 1, 0) : position + reach.window]
        keys, values = keys_and_values(_by_slot(cache)[places(page_table, sequence, slots)].float(), heads)
        scores = torch.einsum("hgd,thd->hgt", grouped[row], keys) * spec.scale
        if spec.softcap:
            scores = torch.tanh(scores / spec.softcap) * spec.softcap
        result[row] = torch.einsum("hgt,thd->hgd", scores.softmax(-1), values)
    return result.flatten(1)


@op(same_as_first, updates={0: 0})
def move_entries(cache: Tensor, moves: Tensor, page_table: Tensor, heads: KvHeads) -> Tensor:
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
