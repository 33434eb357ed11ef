"""Cuts a drafter's head down to some of the tokens, as in FR-Spec (Zhao et al., arXiv 2502.14856)."""

from functools import cache

from torch import Tensor
from torch.fx import Graph, Node

from specc.ir import ops
from specc.ir.graph import arguments, calls, is_call, is_weight, weight_of
from specc.ir.weights import WeightTable
from specc.passes.rules import DRAFT, Builder, Pass, graph_pass


def trim_vocabulary(ids: Tensor, vocabulary: int) -> Pass:
    """pick(linear(x, head)) -> pick(spread(linear(x, head[ids]), ids)), for `pick_among_few`."""

    @graph_pass(preserves_bits=False, on=[DRAFT])
    def trim_vocabulary(graph: Graph, weights: WeightTable) -> int:
        g = Builder(graph, weights)

        @cache
        def trimmed(node: Node) -> Node:
            sources = list(map(trimmed, _sources(node) or ()))
            with graph.inserting_before(node):
                if is_weight(node):
                    return g.weight(weight_of(node).exact()[:, ids], weight_of(node).dtype)
                first, second, *rest = arguments(node)
                if is_call(node, ops.linear):
                    heads = [
                        g.weight(x.values().index_select(0, ids), x.dtype) for x in map(weight_of, second)
                    ]
                    return g.call(ops.linear, first, heads, rest[0], sources)
                if is_call(node, ops.pointwise):
                    return g.call(ops.pointwise, first, sources)
                return g.call(ops.take_rows, *sources, second) if is_call(node, ops.take_rows) else sources[0]

        picks = [each for each in calls(graph, ops.pick) if _is_from_heads(arguments(each)[0])]
        for pick in picks:
            logits = arguments(pick)[0]
            with graph.inserting_before(pick):
                columns = g.weight(ids[None].int(), "int32")
                pick.replace_input_with(logits, g.call(ops.spread, trimmed(logits), columns, vocabulary))
        return len(picks)

    return trim_vocabulary


def _sources(node: Node) -> list[Node] | None:
    """The values that give each of its columns by their own, or None if its op may mix columns."""
    if is_weight(node):
        return []
    given = arguments(node)
    if is_call(node, ops.linear) or is_call(node, ops.pointwise):
        return list(given[-1])
    is_prefix = is_call(node, ops.slice_columns) and not given[1]
    return [given[0]] if is_prefix or is_call(node, ops.take_rows) else None


def _is_from_heads(node: Node) -> bool:
    return (sources := _sources(node)) is not None and all(map(_is_from_heads, sources))
