"""Common subexpressions."""

from collections.abc import Hashable
from typing import Any

from torch.fx import Graph, Node

from specc.ir import ops
from specc.ir.graph import is_weight
from specc.ir.op import Op
from specc.ir.weights import WeightTable
from specc.passes.rules import DRAFT, MODEL, VERIFY, graph_pass

_STATELESS = (ops.find_rows, ops.take_rows, ops.take_rows_or)


@graph_pass(preserves_bits=True, on=[MODEL, VERIFY, DRAFT])
def share_duplicates(graph: Graph, weights: WeightTable) -> int:
    """Calls with the same arguments become one. Ops that may own state are left alone."""
    first: dict[Hashable, Node] = {}
    matches = 0
    for node in graph.nodes:
        if (
            is_weight(node)
            or node.target in _STATELESS
            or (isinstance(node.target, Op) and node.target.row_wise)
        ):
            original = first.setdefault((node.target, _frozen(node.args)), node)
            if original is not node:
                node.replace_all_uses_with(original)
                matches += not is_weight(node)
    return matches


def _frozen(argument: Any) -> Hashable:
    return tuple(map(_frozen, argument)) if isinstance(argument, list | tuple) else argument
