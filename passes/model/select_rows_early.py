"""Computes only the rows that are read."""

from typing import Any

from torch.fx import Node

from specc.ir import ops
from specc.ir.graph import arguments, copy_node, is_weight
from specc.ir.op import Op
from specc.passes.rules import DRAFT, VERIFY, Builder, Replacement, rewrite


@rewrite(ops.take_rows, preserves_bits=True, on=[VERIFY, DRAFT])
def select_rows_early(out: Node) -> Replacement | None:
    """f(x)[rows] -> f(x[rows]), so prefill runs the head and the last MLP only where it samples.

    Sound because `f` is row-wise. It takes in every such op that nothing outside it reads.
    """
    full, rows = arguments(out)
    region = {out}
    node = full
    while node.op != "root":
        is_row_wise = isinstance(node.target, Op) and node.target.row_wise
        if is_row_wise and node.users and region.issuperset(node.users):
            region.add(node)
        elif node is full:
            return None
        node = node.prev

    def build(g: Builder) -> Node:
        copies: dict[Node, Any] = {}
        for member in sorted(region - {out}):
            for source in member.all_input_nodes:
                if source not in copies:
                    copies[source] = source if is_weight(source) else g.call(ops.take_rows, source, rows)
            copies[member] = copy_node(g.graph, member, copies)
        return copies[full]

    return build
