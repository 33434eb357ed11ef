"""Ops that only rearrange or repeat elements. They run on the cells themselves."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import JOINING_OPS, LAYOUT_OPS, Evaluator, apply, op_name, sources
from specc.frontend.incremental.cells import MixesPositions, Unsupported
from specc.frontend.incremental.translation import Translation, rule

_SELECTIONS = ("index", "index_select", "select", "slice")


@rule(*LAYOUT_OPS - {"index", "index_select", "copy", "slice"})
def rearranged(t: Translation, node: Node) -> Any:
    def value_of(source: Node) -> Any:
        is_tensor = isinstance(source.meta.get("val"), Tensor)
        is_moved = source is node.args[0] or (is_tensor and op_name(node) in JOINING_OPS)
        if source in t.data and not is_moved:
            raise Unsupported("selects by a value that depends on the tokens, which has no lowering")
        if source in t.data:
            return t.values[source]
        if is_moved and not t.exported.length_axes(source):
            raise MixesPositions
        return t.cells(source) if is_moved else t.constants.short(source)

    if not _keeps_every_position(t, node) and not _takes_the_last_position(t, node):
        raise Unsupported("takes only some positions, or mixes them outside attention")
    return apply(node, value_of)


def _keeps_every_position(t: Translation, node: Node) -> bool:
    """A part of the sequence would be followed rightly at the probe's length alone."""
    read = (source for source in sources(node) if source in t.data)
    growth = max(_growth(t, value) for source in read for value in _values(source))
    allowed = (growth, 2) if 1 < growth < 2 else (growth,)  # a convolution's padding may be cut off
    return all(_growth(t, value) in allowed for value in _values(node))


def _values(node: Node) -> Sequence[Tensor]:
    return node.meta["val"] if isinstance(node.meta["val"], list | tuple) else [node.meta["val"]]


def _growth(t: Translation, value: Tensor) -> float:
    """Of its size, when the length doubles. It is 1 once the last position has been taken."""
    short, double = (math.prod(t.exported.size_at(n, length) for n in value.shape) for length in (64, 128))
    return double / short if short else 2


def _takes_the_last_position(t: Translation, node: Node) -> bool:
    source: Any = node.args[0]
    if (
        op_name(node) not in _SELECTIONS
        or t.exported.length_axes(node)
        or _growth(t, source.meta["val"]) != 2
    ):
        return False
    (axis,) = t.exported.length_axes(source)

    def takes_last(evaluate: Evaluator) -> bool:
        shape = t.exported.shape_at(source, evaluate.length)
        places = torch.arange(shape[axis]).view(-1, *[1] * (len(shape) - axis - 1)).expand(shape)
        return bool(
            (apply(node, lambda each: places if each is source else evaluate(each)) == shape[axis] - 1).all()
        )

    return takes_last(t.constants.short) and takes_last(t.constants.full)
