"""Computes at compile time what depends only on mask tokens."""

from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from specc.ir import ops
from specc.ir.graph import arguments, copy_node, is_call, is_weight, type_of, weight_of
from specc.ir.op import Op
from specc.passes.rules import DRAFT, Builder, Replacement, rewrite


@rewrite(ops.linear, preserves_bits=False, on=[DRAFT])
def fold_mask_rows(out: Node) -> Replacement | None:
    """f(real rows, and a constant for the rest) -> f(real rows), and the constant f(constant) for the rest.

    Sound because `f` is row-wise. It ends at a matmul, which then skips the mask rows. Skipped if `f` reads
    anything else that varies, such as a position, or if part of it has another reader.
    """
    region, fills, pending = {out}, set[Node](), list(out.all_input_nodes)
    while pending:
        node = pending.pop()
        if is_call(node, ops.take_rows_or):
            fills.add(node)
        elif isinstance(node.target, Op) and node.target.row_wise:
            pending += [] if node in region else node.all_input_nodes
            region.add(node)
        elif not is_weight(node):
            return None
    choices = {(arguments(each)[1], type_of(arguments(each)[0]).extent) for each in fills}
    if len(choices) != 1 or any(not region.issuperset(each.users) for each in region - {out}):
        return None

    def build(g: Builder) -> Node:
        copies: dict[Node, Any] = {each: arguments(each)[0] for each in fills}
        constants = {each: weight_of(arguments(each)[2]).exact() for each in fills}
        for member in sorted(region):
            for weight in filter(is_weight, member.all_input_nodes):
                copies[weight], constants[weight] = weight, weight_of(weight).values()
            copies[member] = copy_node(g.graph, member, copies)
            assert isinstance(member.target, Op)
            constants[member] = member.target(*map_arg(member.args, constants.__getitem__))
        return g.call(ops.take_rows_or, copies[out], choices.pop()[0], g.weight(constants[out]))

    return build
