"""Attention as one op, and the ops on its scores when it is spelled out."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import op_name
from specc.frontend.incremental import attention
from specc.frontend.incremental.attention import Scores
from specc.frontend.incremental.cells import Unsupported
from specc.frontend.incremental.masks import Mask
from specc.frontend.incremental.score_ops import apply_to_scores
from specc.frontend.incremental.translation import Translation, by_name, reads, rule
from specc.ir.attention import Reach


@reads(Scores)
def on_scores(t: Translation, node: Node) -> Any:
    if op_name(node) not in ("bmm", "matmul", "mm"):
        return apply_to_scores(node, t.values, t.constants)
    left: Any = node.args[0]
    right: Any = node.args[1]
    values = t.cells(right)
    return _attend(t, t.values[left], values)


@rule("scaled_dot_product_attention")
@by_name
def scaled_dot_product_attention(
    t: Translation, node: Node, query: Node, key: Node, value: Node, attn_mask: Node | None, **options: Any
) -> Tensor:
    if options["dropout_p"]:
        raise Unsupported("has dropout on, so call eval() before exporting")
    scores, values = _grouped(t, query, key, value, options["scale"])
    if attn_mask in t.data:
        raise Unsupported("has a mask that depends on the tokens")
    if attn_mask is not None:
        scores = scores.masked(
            Mask(attn_mask, "shows" if attn_mask.meta["val"].dtype == torch.bool else "adds")
        )
    return _attend(t, replace(scores, is_causal=options["is_causal"]).normalised(-1), values)


@rule("cached_attention")
@by_name
def cached_attention(
    t: Translation, node: Node, query: Node, key: Node, value: Node, layer: int, **reach: Any
) -> Tensor:
    scores, values = _grouped(t, query, key, value, None)
    return _attend(t, scores.normalised(-1), values, Reach(**reach), layer)


@rule("earlier_rows")
@by_name
def earlier_rows(t: Translation, node: Node, x: Node, back: int) -> Tensor:
    return t.emit.earlier(t.cells(x), back)


def _attend(
    t: Translation, scores: Scores, values: Tensor, reach: Reach | None = None, layer: int | None = None
) -> Tensor:
    reach = reach or Reach(t.masks.window(scores.masks, scores.is_causal))
    return attention.attend(scores, values, t.columns, t.site, t.caches, reach, layer)


def _grouped(t: Translation, query: Node, key: Node, value: Node, scale: Any) -> tuple[Scores, Tensor]:
    queries, keys, values = map(t.cells, (query, key, value))
    if queries.ndim > 2 and queries.shape[-3] > keys.shape[-3]:
        keys, values = (
            each.repeat_interleave(queries.shape[-3] // each.shape[-3], -3) for each in (keys, values)
        )
    scale = t.constants.value(scale)
    scores = attention.multiply(queries, keys)
    return scores.scaled(queries.shape[-1] ** -0.5 if scale is None else scale), values
