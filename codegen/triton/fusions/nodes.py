"""Adding calls that have no place in the IR."""

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from specc.ir.op import Op
from specc.ir.types import Type


class KernelOp(Op):
    """One that exists only as a kernel. It is tested against the ops that it replaces."""

    def __init__(self, name: str, updates: dict[int, int] | None = None) -> None:
        self.__name__, self.updates = name, updates or {}


def insert_call(before: Node, op: Op, arguments: Sequence[Any], types: Sequence[Type]) -> list[Node]:
    """Returns its results. It is part of drafting if `before` is."""
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_function", op, tuple(arguments), name=op.__name__)
        parts = [before.graph.call_function(operator.getitem, (node, i)) for i in range(len(types))]
    node.meta.update(type=tuple(types), drafting=before.meta.get("drafting", False))
    for part, type_ in zip(parts, types, strict=True):
        part.meta["type"] = type_
    return parts


def set_argument(node: Node, place: int, value: Any) -> None:
    """Those that are missing before it become None."""
    node.args = (*node.args, *[None] * (place + 1 - len(node.args)))
    node.update_arg(place, value)
