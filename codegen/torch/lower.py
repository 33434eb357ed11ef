"""Writes each entry point as a list of op calls in JSON."""

from typing import Any

from torch.fx import Graph, Node

from specc.codegen.plan.layout import lay_out, placed
from specc.codegen.plan.lowered import Lowered
from specc.codegen.weights.file import WeightFile
from specc.ir.descriptions import Description
from specc.ir.graph import is_weight, outputs, results_of, weight_of
from specc.ir.op import Op
from specc.ir.program import Program
from specc.runtime.artifact.plan import TorchPlan, TorchStep


def lower(program: Program, file: WeightFile) -> Lowered:
    return Lowered(torch_plan(program, file), file)


def torch_plan(program: Program, file: WeightFile) -> TorchPlan:
    layout = lay_out(program)
    weights = {name: placed(each.type, file.offset(each)) for name, each in program.weights().items()}
    entries = {name: _steps(graph) for name, graph in program.entries.items()}
    results = {
        entry: {name: _encoded(node) for name, node in outputs(graph).items()}
        for entry, graph in program.entries.items()
    }
    return TorchPlan(**vars(layout.describe(layout.end)), entries=entries, results=results, weights=weights)


def _steps(graph: Graph) -> tuple[TorchStep, ...]:
    steps = [node for node in graph.nodes if isinstance(node.target, Op)]
    kept = set(outputs(graph).values())
    last_readers = {source: node for node in steps for source in node.all_input_nodes if source not in kept}
    return tuple(
        TorchStep(
            op=node.target.__name__,
            arguments=_encoded(node.args),
            results=tuple(each.name for each in results_of(node)),
            frees=tuple(each.name for each in node.all_input_nodes if last_readers.get(each) is node),
            drafting=node.meta.get("drafting", False),
        )
        for node in steps
    )


def _encoded(argument: Any) -> Any:
    if is_weight(argument):
        return {"weight": weight_of(argument).name}
    if isinstance(argument, Description):
        return {"description": argument.to_json()}
    if isinstance(argument, Node):
        return {"input": argument.target} if argument.op == "placeholder" else {"value": argument.name}
    return [_encoded(each) for each in argument] if isinstance(argument, list | tuple) else argument
