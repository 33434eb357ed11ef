"""Ops on paged state: the key-value caches and the history of token ids."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specc.ir.attention import LEAST_SCALE, Attention, KvHeads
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
    if heads.bits:
        return _dequantized(entries, heads)
    split = heads.count * heads.key_width
    keys = entries[:, :split].unflatten(1, (heads.count, -1))
    if heads.values_in_keys:
        return keys, keys[..., : heads.value_width]
    return keys, entries[:, split:].unflatten(1, (heads.count, -1))


def _quantized(keys: Tensor, values: Tensor, heads: KvHeads) -> Tensor:
    """For each head: the key's codes, the value's, and their two scales."""
    codes, scales = [], []
    for flat, width, largest in zip((keys, values), heads.code_widths, heads.largest_codes, strict=True):
        vectors = flat.unflatten(1, (heads.count, -1))
        scales.append((vectors.abs().amax(2, keepdim=True) * (1 / largest)).clamp(min=LEAST_SCALE))
        rounded = (vectors * (1 / scales[-1])).nan_to_num(0).round()
        codes.append(torch.nn.functional.pad(rounded, (0, width - vectors.shape[2])))
    parts = torch.cat(codes, 2).to(getattr(torch, f"int{heads.bits}")), torch.cat(scales, 2)
    return torch.cat([each.view(torch.int32) for each in parts], 2).flatten(1)


def _dequantized(entries: Tensor, heads: KvHeads) -> tuple[Tensor, Tensor]:
    words = entries.unflatten(1, (heads.count, -1))
    codes = words[..., :-2].view(getattr(torch, f"int{heads.bits}"))
    keys, values = codes.split(list(heads.code_widths), 2)
    scales = words[..., -2:].view(torch.float32)
    return keys[..., : heads.key_width] * scales[..., :1], values[..., : heads.value_width] * scales[..., 1:]


def joined(keys: Tensor, values: Tensor | None) -> Tensor:
    return keys if values is None else torch.cat([keys, values], 1)


def score_weights(
    products: Tensor,
    distances: Tensor,
    spec: Attention,
    per_head: Sequence[Tensor],
    is_seen: Tensor | None = None,
) -> Tensor:
    """From `[rows, query heads, keys]` to the weights of the values. `distances` is `[rows, 1, keys]`."""
    scores, (sinks, slopes, biases) = products * spec.scale, spec.operands(per_head)
    if spec.softcap:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap
    if slopes is not None:
        scores = scores - slopes[..., None] * distances
    if biases is not None:
        nearest = distances.clamp(0, spec.relative - 1).expand(scores.shape)
        own = biases.unflatten(1, (-1, spec.relative)).expand(len(scores), -1, -1).gather(2, nearest)
        scores = scores + torch.where(distances < spec.relative, own, 0.0)
    if is_seen is not None:
        scores = torch.where(is_seen, scores, -1e30)  # not -inf: a row that is not real may see nothing
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks[..., None].expand(len(scores), -1, 1)], -1).softmax(-1)[..., :-1]


def _row_places(rows: Tensor, page_table: Tensor, offset: int = 0) -> Tensor:
    return places(page_table, rows[:, Row.SEQUENCE].long(), rows[:, Row.SLOT] + offset)


def _written_type(
    cache: Type, keys: Type, values: Type | None, rows: Type, page_table: Type, heads: KvHeads
) -> Type:
    if cache.width != PAGE_SIZE * heads.slot_width:
        raise ValueError(f"a KV cache of {cache.width // PAGE_SIZE} columns cannot hold {heads}")
    return cache


@op(_written_type, updates={0: 0})
def write_cache(
    cache: Tensor, keys: Tensor, values: Tensor | None, rows: Tensor, page_table: Tensor, heads: KvHeads
) -> Tensor:
    """There are no `values` if they are in the keys.

    A back end whose attention gives hidden slots a weight of 0 must store only finite values, as 0 x NaN
    is NaN. It stores 0 in place of any other, and NaN in that head's key, for the rows that see the slot.
    """
    entries = _quantized(keys, values, heads) if heads.bits and values is not None else joined(keys, values)
    _by_slot(cache)[_row_places(rows, page_table)] = entries.to(cache.dtype)
    return cache


def _attention_type(
    queries: Type, cache: Type, rows: Type, page_table: Type, spec: Attention, *_: object
) -> Type:
    return queries.floats(queries.width // spec.heads.key_width * spec.heads.value_width)


@op(_attention_type)
def attention(
    queries: Tensor,
    cache: Tensor,
    rows: Tensor,
    page_table: Tensor,
    spec: Attention,
    per_head: Sequence[Tensor] = (),
) -> Tensor:
    """The cache already holds these rows' keys and values."""
    heads, reach = spec.heads, spec.reach
    grouped = queries.unflatten(1, (heads.count, -1, heads.key_width))
    result = torch.empty(*grouped.shape[:3], heads.value_width)
    for row, (sequence, position, _, _) in enumerate(rows.tolist()):
        first, last = (rows[:, Row.SEQUENCE] == sequence).nonzero()[[0, -1], 0].tolist()
        slots = ancestor_slots(rows, row if reach.causal else last)
        seen = torch.arange(position - position % reach.chunk if reach.chunk else 0, len(slots))
        if reach.window and reach.anchored:
            seen = seen[seen >= rows[first, Row.POSITION] - reach.window]
        elif reach.window:
            seen = seen[(seen - position).abs() < reach.window]
        entries = _by_slot(cache)[places(page_table, sequence, slots[seen])]
        keys, values = (each.float() for each in keys_and_values(entries, heads))
        products = torch.einsum("hgd,thd->hgt", grouped[row], keys)
        own = [each.expand(len(rows), -1)[row : row + 1] for each in per_head]
        weights = score_weights(products.flatten(0, 1)[None], position - seen, spec, own)
        result[row] = torch.einsum("hgt,thd->hgd", weights.reshape(products.shape), values)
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
