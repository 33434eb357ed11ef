"""Attention as one op, and the ops on its scores when it is spelled out."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import op_name
from specc.frontend.incremental import attention, relative
from specc.frontend.incremental.cells import Unsupported, cells_at, columns_of, rows_of
from specc.frontend.incremental.masks import Mask
from specc.frontend.incremental.score_ops import Summary, apply_to_scores, apply_to_summary, masked
from specc.frontend.incremental.scores import Scores, heads_of
from specc.frontend.incremental.translation import Translation, by_name, reads, rule
from specc.ir.attention import Reach
from specc.ir.formulas import operand


@reads(Scores)
def on_scores(t: Translation, node: Node) -> Any:
    if op_name(node) not in ("bmm", "matmul", "mm"):
        return apply_to_scores(t, node)
    left: Any = node.args[0]
    right: Any = node.args[1]
    values = t.cells(right)
    mixed = _attend(t, scores := t.values[left], values)
    scores.uses.append((scores, values, mixed))
    return mixed


@reads(relative.ByDistance)
def on_bias(t: Translation, node: Node) -> Any:
    is_attention = op_name(node) == "scaled_dot_product_attention"
    return (scaled_dot_product_attention if is_attention else relative.apply_to_bias)(t, node)


@reads(Summary)
def on_summary(t: Translation, node: Node) -> Any:
    args: Any = node.args
    for gate, other in (args, args[::-1]) if op_name(node) == "mul" else ():
        if isinstance(summary := t.values.get(gate), Summary) and summary.kind == "share":
            return _gated(t, t.cells(other), summary)
    return apply_to_summary(t, node)


@rule("logsumexp")
@by_name
def logsumexp(t: Translation, node: Node, input: Node, dim: list[int], **_: Any) -> Tensor:
    """Within one token. It is captured whole for the sake of attention sinks."""
    x = t.cells(input)
    peak = t.emit.reduce(x, "amax", dim)
    total = t.emit.reduce(t.emit.pointwise(("exp", ("sub", operand(0), operand(1))), x, peak), "sum", dim)
    return t.emit.pointwise(("add", ("log", operand(0)), operand(1)), total, peak).reshape(t.shape(node))


@rule("scaled_dot_product_attention")
@by_name
def scaled_dot_product_attention(
    t: Translation, node: Node, query: Node, key: Node, value: Node, attn_mask: Node | None, **options: Any
) -> Tensor:
    if options["dropout_p"]:
        raise Unsupported("has dropout on, so call eval() before exporting")
    scores, values = _grouped(t, query, key, value, options["scale"])
    if attn_mask is not None and isinstance(bias := t.values.get(attn_mask), relative.ByDistance):
        scores = relative.added(t, scores, bias)
    elif attn_mask in t.data:
        raise Unsupported("has a mask that depends on the tokens")
    elif attn_mask is not None:
        scores = masked(
            t, scores, Mask(attn_mask, "shows" if attn_mask.meta["val"].dtype == torch.bool else "adds")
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
    reach = reach or t.masks.reach(scores.masks, scores.is_causal)
    return attention.attend(scores, values, t.columns, t.site, t.caches, reach, layer)


def _gated(t: Translation, cells: Tensor, share: Summary) -> Tensor:
    """`attention * sigmoid(logsumexp(scores) - sinks)` is attention with those sinks."""
    summed = share.scores
    for scores, values, mixed in summed.uses:
        is_same = (scores.scale, scores.softcap, scores.masks) == (summed.scale, summed.softcap, summed.masks)
        if (
            is_same
            and scores.relative is summed.relative
            and scores.sinks is None
            and torch.isin(cells, mixed).all()
        ):
            columns, places = columns_of(mixed).flatten().sort()
            places = places[torch.searchsorted(columns, columns_of(cells).contiguous())]
            heads = heads_of(scores.cells[..., :1]).expand_as(mixed).flatten()[places]
            if (heads == heads_of(share.cells)).all() and (rows_of(cells) == rows_of(share.cells)).all():
                with_sinks = _attend(t, replace(scores, sinks=summed.sinks), values)
                return cells_at(rows_of(cells), columns_of(with_sinks).flatten()[places])
    raise Unsupported("multiplies a summary of attention scores by something other than their result")


def _grouped(t: Translation, query: Node, key: Node, value: Node, scale: Any) -> tuple[Scores, Tensor]:
    queries, keys, values = map(t.cells, (query, key, value))
    if queries.ndim > 2 and queries.shape[-3] > keys.shape[-3]:
        keys, values = (
            each.repeat_interleave(queries.shape[-3] // each.shape[-3], -3) for each in (keys, values)
        )
    scale = t.constants.value(scale)
    scores = attention.multiply(queries, keys)
    return scores.scaled(queries.shape[-1] ** -0.5 if scale is None else scale), values
