"""Rewrites a product of attention weights and values as attention over a paged cache."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.incremental.arithmetic import Constant
from specc.frontend.incremental.cells import (
    Columns,
    MixesPositions,
    Unsupported,
    cells_at,
    common_row,
    distinct,
)
from specc.frontend.incremental.scores import Scores, counts_up, heads_of, key_rows, multiply, per_key
from specc.frontend.incremental.site import Site
from specc.ir import ops
from specc.ir.attention import Attention, KvHeads, Reach
from specc.ir.graph import add_input, call
from specc.ir.types import paged

__all__ = ["Caches", "attend", "multiply"]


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
    if not counts_up(key_rows(scores.cells)):
        raise MixesPositions
    score_heads = heads_of(scores.cells[..., 0])
    parts = scores.queries[score_heads], scores.keys[score_heads], per_key(values)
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
    reach = replace(reach, window=site.narrowed(reach.window))
    spec = Attention(
        kv_heads,
        scores.scale,
        reach,
        scores.softcap,
        sinks=scores.sinks is not None,
        alibi=scores.slopes is not None,
        relative=0 if scores.relative is None else scores.relative.shape[1],
    )
    chosen = score_heads.expand(leading).flatten()[firsts][order]
    per_head = [
        columns.constant(each.value[chosen]) if isinstance(each, Constant) else columns.value(each[chosen])
        for each in (
            scores.sinks,
            None if scores.slopes is None else Constant(scores.slopes),
            scores.relative,
        )
        if each is not None
    ]
    mixed = call(columns.graph, ops.attention, query, cache, *where, spec, *[per_head] * bool(per_head))
    mixed_columns = columns.register(mixed).view(-1, value_width)[order.argsort()[heads]]
    return cells_at(common_row(scores.cells)[..., None], mixed_columns)
