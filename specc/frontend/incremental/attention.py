"""Recognises attention, as one op or spelled out, and rewrites it over a paged cache."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.incremental.cells import (
    PROBE_LENGTH,
    Columns,
    MixesPositions,
    Unsupported,
    cells_at,
    columns_of,
    common_row,
    distinct,
    rows_of,
)
from specc.frontend.incremental.masks import Mask
from specc.frontend.incremental.site import Site
from specc.ir import ops
from specc.ir.attention import Attention, KvHeads, Reach
from specc.ir.graph import add_input, call
from specc.ir.types import paged


@dataclass(frozen=True)
class Scores:
    """Products of queries and keys on their way to a softmax.

    Each cell has the query's row, and the column `head * PROBE_LENGTH + key's row`.
    """

    cells: Tensor
    queries: Tensor  # columns, [heads, size]
    keys: Tensor
    scale: float = 1.0
    softcap: float = 0.0
    masks: tuple[Mask, ...] = ()
    is_causal: bool = False
    is_normalised: bool = False

    def scaled(self, factor: float) -> "Scores":
        if self.is_normalised or factor <= 0:
            raise Unsupported("rescales attention weights, which has no lowering")
        return replace(self, scale=self.scale * factor, softcap=self.softcap * factor)

    def capped(self) -> "Scores":
        if self.is_normalised or self.softcap or self.masks:
            raise Unsupported("has no lowering at that point of attention")
        return replace(self, softcap=1.0)

    def masked(self, mask: Mask) -> "Scores":
        if self.is_normalised or not _counts_up(rows_of(self.cells).mT) or not _counts_up(self._key_rows()):
            raise Unsupported("has no lowering at that point of attention")
        return replace(self, masks=(*self.masks, mask))

    def normalised(self, axis: int) -> "Scores":
        if self.is_normalised or not _counts_up(self._key_rows().movedim(axis, -1)):
            raise Unsupported("is not taken over the keys, so the attention is not causal")
        return replace(self, is_normalised=True)

    def _key_rows(self) -> Tensor:
        return columns_of(self.cells) % PROBE_LENGTH


def _counts_up(rows: Tensor) -> bool:
    return rows.shape[-1] == PROBE_LENGTH and bool((rows == torch.arange(PROBE_LENGTH)).all())


def _per_key(vectors: Tensor) -> Tensor:
    """The columns of `[..., keys, size]`, which must be the same for every key, as `[..., 1, size]`."""
    columns = columns_of(vectors)
    if not _counts_up(common_row(vectors)) or (columns != columns[..., :1, :]).any():
        raise MixesPositions
    return columns[..., :1, :]


def multiply(queries: Tensor, keys: Tensor) -> Scores:
    """`queries @ keys.mT`."""
    pairs = torch.cat(torch.broadcast_tensors(columns_of(queries), _per_key(keys)), -1)
    firsts, heads = distinct(pairs)
    cells = cells_at(
        common_row(queries)[..., None], heads[..., None] * PROBE_LENGTH + torch.arange(PROBE_LENGTH)
    )
    query_columns, key_columns = pairs.flatten(0, -2)[firsts].chunk(2, 1)
    return Scores(cells, query_columns, key_columns)


class Caches:
    """The caches of one graph, by name. A model's layers that read the same keys and values share one."""

    def __init__(self, columns: Columns, site: Site) -> None:
        self._columns, self._site = columns, site
        self.newest: dict[str, Node] = {}
        self._written: dict[tuple[Node, ...], Node] = {}

    def holding(self, entries: Tensor, heads: KvHeads, layer: int | None) -> Node:
        """`entries` has the columns of a key, then of a value, for each head."""
        graph, site = self._columns.graph, self._site
        parts = tuple(map(self._columns.value, entries.split([heads.key_width, heads.value_width], 1)))
        if layer is not None or parts not in self._written:
            name = f"{site.owner}.cache{len(self.newest) if layer is None else layer}"
            if name in self.newest:
                raise Unsupported("uses one layer's cache twice")
            cache = add_input(graph, name, paged(entries.numel(), site.dtype))
            where = site.signature.inputs(graph, "rows", "page_table")
            self._written[parts] = self.newest[name] = call(
                graph, ops.write_cache, cache, *parts, *where, heads
            )
        return self._written[parts]


def attend(
    scores: Scores,
    values: Tensor,
    columns: Columns,
    site: Site,
    caches: Caches,
    reach: Reach,
    layer: int | None,
) -> Tensor:
    """`scores @ values`. `layer` is the cache's number, where a drafter names one."""
    key_width, value_width = scores.keys.shape[1], values.shape[-1]
    if not scores.is_normalised:
        raise Unsupported("is attention without a softmax, which has no lowering")
    if not _counts_up(columns_of(scores.cells) % PROBE_LENGTH):
        raise MixesPositions
    score_heads = columns_of(scores.cells[..., 0]) // PROBE_LENGTH
    parts = scores.queries[score_heads], scores.keys[score_heads], _per_key(values)
    leading = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
    triples = torch.cat([part.expand(*leading, -1) for part in parts], -1)
    firsts, heads = distinct(triples)
    queries, entries = triples.flatten(0, -2)[firsts].split([key_width, key_width + value_width], 1)

    # Heads whose keys and values are the same columns were repeated from one: cache that once.
    shared, groups = distinct(entries)
    if groups.bincount().unique().numel() > 1:
        shared = groups = torch.arange(len(entries))
    order = groups.argsort(stable=True)
    kv_heads = KvHeads(len(shared), key_width, value_width)
    query, cache = columns.value(queries[order]), caches.holding(entries[shared], kv_heads, layer)
    where = site.signature.inputs(columns.graph, "rows", "page_table")
    spec = Attention(
        kv_heads, scores.scale, replace(reach, window=site.narrowed(reach.window)), scores.softcap
    )
    mixed = call(columns.graph, ops.attention, query, cache, *where, spec)
    mixed_columns = columns.register(mixed).view(-1, value_width)[order.argsort()[heads]]
    return cells_at(common_row(scores.cells)[..., None], mixed_columns)
