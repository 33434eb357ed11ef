"""Common subexpressions."""

from collections.abc import Hashable
from typing import Any

from torch.fx import Graph, Node

from specc.ir.graph import is_weight
from specc.ir.op import Op
from specc.ir.types import Type
from specc.ir.weights import WeightTable
from specc.passes.rules import DRAFT, MODEL, VERIFY, graph_pass


@graph_pass(preserves_bits=True, on=[MODEL, VERIFY, DRAFT])
def share_duplicates(graph: Graph, weights: WeightTable) -> int:
    """Calls with the same arguments become one, unless they update state or have several results."""
    first: dict[Hashable, Node] = {}
    matches = 0
    for node in graph.nodes:
        is_pure = (
            isinstance(node.target, Op) and not node.target.updates and isinstance(node.meta["type"], Type)
        )
        if is_pure or is_weight(node):
            original = first.setdefault((node.target, _frozen(node.args)), node)
            if original is not node:
                node.replace_all_uses_with(original)
                matches += not is_weight(node)
    return matches


def _frozen(argument: Any) -> Hashable:
    return tuple(map(_frozen, argument)) if isinstance(argument, list | tuple) else argument
