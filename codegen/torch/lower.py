"""Writes each entry point as a list of op calls in JSON."""

from typing import Any

from torch.fx import Graph, Node

from specc.codegen.plan.layout import lay_out, pitch_of
from specc.codegen.plan.lowered import Lowered
from specc.codegen.weights.file import WeightFile
from specc.ir.descriptions import Description
from specc.ir.graph import is_weight, outputs, results_of, weight_of
from specc.ir.op import Op
from specc.ir.program import Program


def lower(program: Program, file: WeightFile) -> Lowered:
    layout = lay_out(program)
    weights = {
        name: vars(weight.type) | {"offset": file.offset(weight), "pitch": pitch_of(weight.type)}
        for name, weight in program.weights().items()
    }
    entries = {name: _steps(graph) for name, graph in program.entries.items()}
    results = {
        entry: {name: _encoded(node) for name, node in outputs(graph).items()}
        for entry, graph in program.entries.items()
    }
    plan = layout.describe(layout.end) | {"weights": weights, "entries": entries, "results": results}
    return Lowered(plan, file)


def _steps(graph: Graph) -> list[dict[str, Any]]:
    steps = [node for node in graph.nodes if isinstance(node.target, Op)]
    kept = set(outputs(graph).values())
    last_readers = {source: node for node in steps for source in node.all_input_nodes if source not in kept}
    return [
        {
            "op": node.target.__name__,
            "arguments": _encoded(node.args),
            "results": [each.name for each in results_of(node)],
            "frees": [each.name for each in node.all_input_nodes if last_readers.get(each) is node],
            "drafting": node.meta.get("drafting", False),
        }
        for node in steps
    ]


def _encoded(argument: Any) -> Any:
    if is_weight(argument):
        return {"weight": weight_of(argument).name}
    if isinstance(argument, Description):
        return {"description": argument.to_json()}
    if isinstance(argument, Node):
        return {"input": argument.target} if argument.op == "placeholder" else {"value": argument.name}
    return [_encoded(each) for each in argument] if isinstance(argument, list | tuple) else argument
