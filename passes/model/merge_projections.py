"""One matmul for queries, keys and values."""

from collections import defaultdict

import torch
from torch.fx import Graph, Node

from specc.ir import ops
from specc.ir.graph import add_weight, arguments, call, calls, is_weight, type_of, weight_of
from specc.ir.weights import WeightTable
from specc.passes.rules import graph_pass


@graph_pass(preserves_bits=True)
def merge_projections(graph: Graph, weights: WeightTable) -> int:
    """linear(x, a), linear(x, b) -> slices of linear(x, [a; b]): one launch and one long stream of weights.

    Each output is still its own sum. Skipped unless the epilogues agree and read only weights.
    """
    siblings: dict[object, list[Node]] = defaultdict(list)
    for node in calls(graph, ops.linear):
        x, matrices, epilogue, extras = arguments(node)
        if len(matrices) == 1 and all(map(is_weight, extras)) and len(matrices[0].users) == 1:
            siblings[x, epilogue, type_of(matrices[0]).dtype].append(node)
    groups = [group for group in siblings.values() if len(group) > 1]
    for group in groups:
        x, (first,), epilogue, _ = arguments(group[0])
        parts = [part for node in group for part in weight_of(arguments(node)[1][0]).parts]
        with graph.inserting_before(group[0]):
            matrix = add_weight(graph, weights.add(*parts, dtype=type_of(first).dtype))
            extras = [
                add_weight(graph, weights.add(torch.cat([weight_of(each).exact() for each in same_place], 1)))
                for same_place in zip(*(arguments(node)[3] for node in group), strict=True)
            ]
            merged, start = call(graph, ops.linear, x, [matrix], epilogue, extras), 0
            for node in group:
                node.replace_all_uses_with(call(graph, ops.slice_columns, merged, start, type_of(node).width))
                start += type_of(node).width
    return len(groups)
