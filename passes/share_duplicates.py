"""Common subexpressions."""

from collections.abc import Hashable
from typing import Any

from torch.fx import Graph, Node

from specc.ir.graph import is_weight
from specc.ir.op import Op
from specc.ir.weights import WeightTable
from specc.passes.driver import graph_pass


@graph_pass(preserves_bits=True)
def share_duplicates(graph: Graph, weights: WeightTable) -> int:
    """Row-wise calls with the same arguments become one. Other ops may own state, and are left alone."""
    first: dict[Hashable, Node] = {}
    matches = 0
    for node in graph.nodes:
        if is_weight(node) or (isinstance(node.target, Op) and node.target.row_wise):
            original = first.setdefault((node.target, _frozen(node.args)), node)
            if original is not node:
                node.replace_all_uses_with(original)
                matches += not is_weight(node)
    return matches


def _frozen(argument: Any) -> Hashable:
    return tuple(map(_frozen, argument)) if isinstance(argument, list | tuple) else argument
