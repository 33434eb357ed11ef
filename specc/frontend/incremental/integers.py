"""Arithmetic on ids is done in float32, so it must be known to stay small."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import op_name, sources
from specc.frontend.incremental.cells import LARGEST_INTEGER, Unsupported
from specc.frontend.incremental.translation import Translation

_PLACES = ("topk", "max", "argmax")  # their integers are places in their first argument


def is_integer(value: Any) -> bool:
    """Of a node or a number."""
    value = value.meta["val"] if isinstance(value, Node) else value
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
    return isinstance(value, int | torch.SymInt)


def require_small(t: Translation, node: Node) -> None:
    """If the node makes integers."""
    if is_integer(node) and _magnitude(t, node, {}) > min(
        LARGEST_INTEGER, torch.iinfo(node.meta["val"].dtype).max
    ):
        raise Unsupported("makes integers that may be too large to compute in floats, as a hash of ids does")


def _magnitude(t: Translation, node: Any, known: dict[Node, float]) -> float:
    if not isinstance(node, Node):
        return abs(node)
    if node not in known:
        known[node] = _from_sources(t, node, known)
    return known[node]


def _from_sources(t: Translation, node: Node, known: dict[Node, float]) -> float:
    name, value = op_name(node), node.meta["val"]
    if isinstance(value, Tensor) and not is_integer(node):
        return 1 if value.dtype == torch.bool else math.inf
    if node not in t.data:
        return float(torch.as_tensor(t.constants.full(node)).abs().max())
    if node in t.exported.roles:
        return t.site.signature.vocabulary
    if name in _PLACES:
        return math.prod(t.shape(sources(node)[0]))
    if name == "mul":
        return math.prod(_magnitude(t, each, known) for each in node.args)
    if name in ("add", "sub"):
        return sum(_magnitude(t, each, known) for each in node.args) * _magnitude(
            t, node.kwargs.get("alpha", 1), known
        )
    if name == "sum":
        return _magnitude(t, node.args[0], known) * math.prod(t.shape(sources(node)[0]))
    operands = [*sources(node), *(each for each in node.args if isinstance(each, int))]
    return math.inf if name == "pow" else max(_magnitude(t, each, known) for each in operands)
