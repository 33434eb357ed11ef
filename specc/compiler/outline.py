"""`graph.json`: each entry point's calls, for drawing a round and for counting what it reads."""

from typing import Any

from torch.fx import Graph, Node

from specc.codegen.plan.calls import gate_of
from specc.codegen.plan.lowered import bytes_read
from specc.codegen.plan.memory import can_be_a_view
from specc.ir.graph import is_weight, results_of, type_of
from specc.ir.op import Op
from specc.ir.program import Program
from specc.ir.text import type_text


def outline(program: Program) -> dict[str, list[dict[str, Any]]]:
    return {name: _calls(graph) for name, graph in program.entries.items()}


def _calls(graph: Graph) -> list[dict[str, Any]]:
    calls, makers = list[dict[str, Any]](), dict[Node, int]()
    for node in (each for each in graph.nodes if isinstance(each.target, Op)):
        reads = sorted({makers[each] for each in node.all_input_nodes if each in makers})
        if can_be_a_view(node):
            makers.update(zip([node], reads, strict=False))
            continue
        weights = [type_of(each) for each in node.all_input_nodes if is_weight(each)]
        makers |= dict.fromkeys(results_of(node), len(calls))
        calls.append(
            {
                "op": node.target.__name__,
                "result": type_text(type_of(results_of(node)[0])),
                "matrices": [type_text(each) for each in weights if each.capacity > 1],
                "reads": reads,
                "gate": gate_of(node),
                "weight_bytes": bytes_read(node),
                "drafting": node.meta.get("drafting", False),
            }
        )
    return calls
