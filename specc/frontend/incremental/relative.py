"""A bias on attention scores that each query looks up, in a table of its own, by the key's distance."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import op_name
from specc.frontend.incremental.cells import Unsupported
from specc.frontend.incremental.masks import HIDDEN_BELOW, Mask
from specc.frontend.incremental.scores import Scores
from specc.frontend.incremental.translation import Translation

_NONE = -1


@dataclass(frozen=True)
class ByDistance:
    """Stands for `[..., queries, keys]`, where the key is not later than the query."""

    table: Tensor  # cells, [..., queries, entries]
    entries: Tensor  # for each distance in the context: the place in the table, or _NONE for a bias of 0
    mask: Mask | None = None  # that has been merged into it


def by_distance(t: Translation, node: Node) -> ByDistance:
    """For an op that spreads values of the tokens over each pair of positions."""
    args: Any = node.args
    if op_name(node) != "gather" or args[2] in t.data:
        raise Unsupported("makes a bias on attention scores from the tokens, which has no lowering")
    table, axis, index = args[:3]
    cells = t.cells(table)
    if axis % cells.ndim != cells.ndim - 1 or list(cells.shape[:-1]) != t.shape(index)[:-1]:
        raise Unsupported("has no lowering unless each query looks up the distances of its keys")
    return ByDistance(cells, t.masks.by_distance(index))


def apply_to_bias(t: Translation, node: Node) -> ByDistance:
    name = op_name(node)
    args: Any = node.args
    place = int(name == "where")
    bias, others = t.values.get(args[place]), [each for i, each in enumerate(args) if i != place]
    if isinstance(bias, ByDistance) and name == "_to_copy":
        return bias
    if isinstance(bias, ByDistance) and bias.mask is None:
        is_static = not any(isinstance(each, Node) and each in t.data for each in others)
        if name == "where" and is_static and (t.constants.number(args[2]) or 0) <= HIDDEN_BELOW:
            return replace(bias, mask=Mask(args[0], "shows"))
        if name == "add" and is_static and isinstance(args[1], Node) and not node.kwargs:
            return replace(bias, mask=Mask(args[1], "adds"))
        if name == "masked_fill" and is_static and t.constants.number(args[2]) == 0:
            return replace(bias, entries=bias.entries.masked_fill(t.masks.by_distance(args[1]), _NONE))
        if name == "mul" and (not isinstance(args[1], Node) or t.shape(args[1])[-1:] in ([], [1])):
            return replace(bias, table=t.combined("mul", bias.table, args[1]))
    raise Unsupported("has no lowering on a bias by distance")


def added(t: Translation, scores: Scores, bias: ByDistance) -> Scores:
    extent = int((bias.entries != _NONE).sum())
    if not 0 < extent <= bias.table.shape[-1] or (bias.entries[:extent] == _NONE).any():
        raise Unsupported("adds a bias by distance that does not end where its table does")
    scores = scores.with_relative(bias.table[..., bias.entries[:extent]])
    return scores if bias.mask is None else scores.masked(bias.mask, t.masks.bias(bias.mask))
