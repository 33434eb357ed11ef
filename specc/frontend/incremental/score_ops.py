"""The ops that may lie between a product of queries and keys and its use: scales, caps, masks, softmax."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.fx import Node

from specc.frontend.exported import (
    LAYOUT_OPS,
    apply,
    op_name,
)
from specc.frontend.incremental.attention import Scores
from specc.frontend.incremental.cells import (
    Unsupported,
)
from specc.frontend.incremental.constants import Constants
from specc.frontend.incremental.masks import HIDDEN_BELOW, Mask


def apply_to_scores(node: Node, values: Mapping[Node, Any], constants: Constants) -> Scores:
    name = op_name(node)
    args: Any = node.args
    if name in ("cat", "stack"):
        raise Unsupported("joins attention scores to other values, as attention sinks do")
    place = next(i for i, each in enumerate(args) if isinstance(values.get(_node(each)), Scores))
    scores, others = values[args[place]], [each for i, each in enumerate(args) if i != place]
    if name in LAYOUT_OPS and place == 0:
        cells = apply(node, lambda source: scores.cells if source is args[0] else constants.short(source))
        return replace(scores, cells=cells)
    if any(_node(each) in constants.data for each in others):
        raise Unsupported("changes attention scores by a value that depends on the tokens")
    if name == "_to_copy":
        return scores
    if name in ("softmax", "_softmax"):
        return scores.normalised(args[1])
    if name == "tanh":
        return scores.capped()
    if (name == "mul" or (name == "div" and place == 0)) and isinstance(
        by := constants.number(others[0]), float
    ):
        return scores.scaled(by if name == "mul" else 1 / by)
    if name in ("add", "sub") and constants.number(others[0]) is not None and (name == "add" or place == 0):
        return scores  # the softmax cancels it
    if name == "add" and node.kwargs.get("alpha", 1) == 1:
        return scores.masked(Mask(others[0], "adds"))
    if name in ("masked_fill", "where") and (constants.number(others[1]) or 0) <= HIDDEN_BELOW:
        return scores.masked(Mask(others[0], "shows" if name == "where" and place == 1 else "hides"))
    raise Unsupported("has no lowering on attention scores")


def _node(argument: Any) -> Any:
    return argument if isinstance(argument, Node) else None
