"""Serves matrices whose columns were quantized in another order, as GPTQ's act-order does."""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from specc.ir import ops
from specc.ir.codes import Codes
from specc.ir.formulas import operand
from specc.ir.graph import arguments, is_call, is_weight, type_of, weight_of
from specc.ir.ops.model.routing import expert_rows
from specc.ir.weights import WeightTable
from specc.passes.rules import DRAFT, MODEL, Builder, graph_pass


@graph_pass(preserves_bits=False, on=[MODEL, DRAFT])
def order_columns(graph: Graph, weights: WeightTable) -> int:
    """linear(x, w) -> linear(x[:, order], w[:, order]), where `w[:, order]` is the matrix as it is stored.

    It runs before any fusion, while each matmul has one matrix. A table's rows are put back in order instead.
    """
    g, found = Builder(graph, weights), 0
    for node in list(filter(is_weight, graph.nodes)):
        weight = weight_of(node)
        if (codes := weight.codes()) and codes.is_reordered:
            for reader in list(node.users):
                with graph.inserting_before(reader):
                    replacement = _on_stored(g, reader, codes)
                replacement.meta = reader.meta | replacement.meta
                reader.replace_all_uses_with(replacement)
                graph.erase_node(reader)
            if weights.holds(weight):
                weights.discard(weight)  # so that no drafter's copy becomes this one
            found += 1
    return found


def _on_stored(g: Builder, reader: Node, codes: Codes) -> Node:
    first, second, *rest = arguments(reader)
    is_routed = is_call(reader, ops.routed_linear)
    height = expert_rows(rest[1]) if is_routed else codes.shape[0]
    orders = codes.column_orders(torch.arange(0, codes.shape[0], height))
    matrices = [each[:, order] for each, order in zip(codes.matrix.split(height), orders, strict=True)]
    stored = g.weight(torch.cat(matrices), codes.scheme.name)
    if is_routed:
        return g.call(ops.routed_linear, _for_experts(g, first, rest[0], orders), stored, *rest)
    if is_call(reader, ops.lookup):
        return _gathered(g, g.call(ops.lookup, stored, second, *rest), orders[0].argsort())
    return g.call(ops.linear, _gathered(g, first, orders[0]), [stored], *rest)


def _for_experts(g: Builder, x: Node, ids: Node, orders: Tensor) -> Node:
    """Each input in the order of the expert that was chosen for it."""
    starts = torch.arange(0, type_of(x).width, orders.shape[1])
    if (orders == orders[0]).all():
        return _gathered(g, x, (starts[:, None] + orders[0]).flatten())
    table, count = g.weight(orders.float()), type_of(ids).width
    places = g.call(ops.concat, [g.call(ops.lookup, table, ids, choice) for choice in range(count)])
    if len(starts) > 1:
        shifts = g.weight(starts.repeat_interleave(orders.shape[1])[None].float())
        places = g.call(ops.pointwise, ("add", operand(0), operand(1)), [places, shifts])
    return g.call(ops.take_columns, x, g.call(ops.convert, places, "int32"))


def _gathered(g: Builder, x: Node, columns: Tensor) -> Node:
    return g.call(ops.gather_columns, x, g.weight(columns[None].int(), "int32"))
