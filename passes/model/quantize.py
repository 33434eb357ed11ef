"""Chooses which matrices are stored in 8 or 4 bits. Their codes are computed as `weights.bin` is written."""

from torch.fx import Graph, Node

from specc.ir import ops
from specc.ir.graph import (
    add_weight,
    arguments,
    calls,
    is_weight,
    maker_of,
    matrices_of,
    type_of,
    weight_of,
)
from specc.ir.ops.model.routing import expert_rows
from specc.ir.quantization import GROUP
from specc.ir.schemes import is_quantized, scheme_of
from specc.ir.weights import Weight, WeightTable
from specc.passes.rules import DRAFT, Pass, graph_pass


def quantize_target(dtype: str) -> Pass:
    """The embedding and the head get 8 bits even beside 4: their errors go straight into the logits."""

    @graph_pass(preserves_bits=False)
    def quantize(graph: Graph, weights: WeightTable) -> int:
        wanted, heads = dict.fromkeys(_matrices(graph), dtype), calls(graph, ops.linear)[-1:]
        ends = [*_tables(graph), *(each for head in heads for each in arguments(head)[1])]
        before = {weight_of(node) for node in [*wanted, *ends]}
        count = _store(graph, weights, wanted | dict.fromkeys(ends, "int8"))
        for replaced in before - {weight_of(node) for node in graph.nodes if is_weight(node) and node.users}:
            weights.discard(replaced)  # so that a drafter's copy finds the quantized one
        return count

    return quantize


def quantize_drafter(dtype: str, head: Weight | None, head_dtype: str) -> Pass:
    """What it borrows stays as the target has it, unless a copy of the `head` would be cheaper."""

    @graph_pass(preserves_bits=False, on=[DRAFT])
    def quantize(graph: Graph, weights: WeightTable) -> int:
        own = {node for node in filter(is_weight, graph.nodes) if weights.holds(weight_of(node))}
        matrices, tables = _matrices(graph), _tables(graph)
        wanted = dict.fromkeys(tables, "int8") | dict.fromkeys(matrices, dtype)
        wanted = {node: each for node, each in wanted.items() if node in own and is_quantized(dtype)}
        if is_quantized(head_dtype):
            wanted |= {node: head_dtype for node in matrices if weight_of(node) is head}
        return _store(graph, weights, wanted)

    return quantize


def _matrices(graph: Graph) -> list[Node]:
    routers = _routers(graph)
    matmuls = (node for node in graph.nodes if any(matrices_of(node).values()) and node not in routers)
    return [each for node in matmuls for each in matrices_of(node)]


def _tables(graph: Graph) -> list[Node]:
    """Those in float32 hold positions, or experts' biases."""
    tables = (each for node in graph.nodes for each, share in matrices_of(node).items() if not share)
    return [each for each in tables if type_of(each).dtype not in ("float32", "int32")]


def _routers(graph: Graph) -> set[Node]:
    """The matmuls whose results choose experts. They are small, and an error in one changes the expert."""
    found = set()
    for experts in calls(graph, ops.routed_linear):
        _, table, ids, outputs = arguments(experts)
        widest = 2 * type_of(table).capacity // expert_rows(outputs)  # a router may score a few more
        pending, seen = [ids], {ids}
        while pending:
            node = maker_of(pending.pop())
            if matrices_of(node):
                found.add(node)
            else:
                scores = {each for each in node.all_input_nodes if type_of(each).width <= widest} - seen
                seen |= scores
                pending += scores
    return found


def _bits(dtype: str) -> int:
    return scheme_of(dtype).bits if is_quantized(dtype) else 16


def _store(graph: Graph, weights: WeightTable, wanted: dict[Node, str]) -> int:
    changed = set()
    for node, dtype in wanted.items():
        type_ = type_of(node)
        if min(type_.capacity, type_.width) >= GROUP and _bits(dtype) < _bits(type_.dtype):
            changed.add(weight := weights.add(*weight_of(node).parts, dtype=dtype))
            with graph.inserting_before(node):
                node.replace_all_uses_with(add_weight(graph, weight))
    return len(changed)
