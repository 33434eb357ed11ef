"""The ops that may lie between a product of queries and keys and its use: scales, caps, masks, softmax."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import LAYOUT_OPS, apply, named_arguments, op_name
from specc.frontend.incremental.arithmetic import Constant, Operand
from specc.frontend.incremental.cells import Unsupported
from specc.frontend.incremental.masks import HIDDEN_BELOW, Mask
from specc.frontend.incremental.positions import is_square
from specc.frontend.incremental.relative import ByDistance, added
from specc.frontend.incremental.scores import Scores, query_of
from specc.frontend.incremental.translation import Translation


@dataclass(frozen=True)
class Summary:
    """One number for each query and head, made from all its scores.

    `kind` is "max", "logsumexp", "log_odds" for that less a sink, or "share" for the sigmoid of those: the
    weight that the sink leaves to the keys.
    """

    kind: str
    scores: Scores
    cells: Tensor  # as `query_of` gives them


def apply_to_scores(t: Translation, node: Node) -> Any:
    name = op_name(node)
    args: Any = node.args
    if name in ("cat", "stack"):
        return _joined(t, node)
    place = next(i for i, each in enumerate(args) if isinstance(_value(t, each), Scores))
    scores, others = t.values[args[place]], [each for i, each in enumerate(args) if i != place]
    if name in LAYOUT_OPS and place == 0:
        return _laid_out(t, node, scores)
    summary = _value(t, others[0]) if name == "sub" and place == 0 else None
    if isinstance(summary, Summary) and (query_of(scores.cells) == summary.cells).all():
        return scores.shifted()
    if name == "add" and not node.kwargs and isinstance(bias := _value(t, others[0]), ByDistance):
        return added(t, scores, bias)
    if any(isinstance(each, Node) and each in t.data for each in others):
        raise Unsupported("changes attention scores by a value that depends on the tokens")
    if name == "_to_copy":
        return scores
    if name in ("softmax", "_softmax"):
        return scores.normalised(args[1])
    if name in ("max", "amax", "logsumexp") and others and not scores.is_normalised:
        return _summary(node, scores)
    if name == "tanh":
        return scores.capped()
    if (name == "mul" or (name == "div" and place == 0)) and isinstance(
        by := t.constants.number(others[0]), float
    ):
        return scores.scaled(by if name == "mul" else 1 / by)
    if name == "mul" and is_square(t.exported, others[0]) and not scores.masks:
        return masked(t, scores, Mask(others[0], "multiplies"))
    if name == "maximum" and (t.constants.number(others[0]) or 0) <= HIDDEN_BELOW:
        return scores  # a hidden score stays so
    alpha: Any = node.kwargs.get("alpha", 1)
    if (name in ("add", "sub") and place == 0) or (name == "add" and alpha == 1):
        if t.constants.number(others[0]) is not None:
            return scores.shifted()
        return masked(t, scores, Mask(others[0], "adds", alpha if name == "add" else -alpha))
    if name in ("masked_fill", "where") and (t.constants.number(others[1]) or 0) <= HIDDEN_BELOW:
        return masked(t, scores, Mask(others[0], "shows" if name == "where" and place == 1 else "hides"))
    raise Unsupported("has no lowering on attention scores")


def apply_to_summary(t: Translation, node: Node) -> Summary:
    name, summary = op_name(node), _value(t, node.args[0])
    if isinstance(summary, Summary):
        if name == "_to_copy" or (name == "getitem" and node.args[1] == 0):  # `max` also gives the places
            return summary
        if name in LAYOUT_OPS and name != "getitem":
            return _laid_out(t, node, summary)
        if (name, summary.kind) == ("sub", "logsumexp") and not node.kwargs:
            scores = summary.scores.with_sinks(_sinks(t, node.args[1]), summary.cells)
            return Summary("log_odds", scores, summary.cells)
        if (name, summary.kind) == ("sigmoid", "log_odds"):
            return replace(summary, kind="share")
    raise Unsupported("has no lowering on a summary of attention scores")


def masked(t: Translation, scores: Scores, mask: Mask) -> Scores:
    return scores.masked(mask, t.masks.bias(mask))


def _joined(t: Translation, node: Node) -> Scores:
    parts, axis = named_arguments(node).values()
    others: Any = [each for each in parts if not isinstance(_value(t, each), Scores)]
    if op_name(node) != "cat" or len(parts) != 2 or len(others) != 1 or t.shape(others[0])[axis] != 1:
        raise Unsupported("joins attention scores to something other than one sink for each head")
    is_first = parts[0] is others[0]
    return t.values[parts[int(is_first)]].joined(_sinks(t, others[0]), axis, is_first)


def _sinks(t: Translation, given: Any) -> Operand:
    if isinstance(given, Node) and given not in t.data and isinstance(given.meta["val"], Tensor):
        value = t.constants.short(given)
        if not any(value.stride(axis) for axis in t.exported.length_axes(given)):
            return Constant(value)  # only repeated for each position, so it needs no table
    sinks = t.operand(given)
    return Constant(torch.tensor(sinks)) if isinstance(sinks, float) else sinks


def _summary(node: Node, scores: Scores) -> Summary:
    given = named_arguments(node)
    axis, *more = given["dim"] if isinstance(given["dim"], list | tuple) else [given["dim"]]
    if more:
        raise Unsupported("has no lowering on attention scores")
    cells = scores.queries_along(axis)
    kind = "logsumexp" if op_name(node) == "logsumexp" else "max"
    return Summary(kind, scores, cells if given["keepdim"] else cells.squeeze(axis))


def _laid_out(t: Translation, node: Node, value: Any) -> Any:
    cells = apply(node, lambda source: value.cells if source is node.args[0] else t.constants.short(source))
    return replace(value, cells=cells)


def _value(t: Translation, argument: Any) -> Any:
    return t.values.get(argument) if isinstance(argument, Node) else None
