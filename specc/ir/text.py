"""Graphs as people read them."""

from typing import Any

from torch.fx import Graph, Node

from specc.ir.formulas import BINARY, UNARY
from specc.ir.graph import inputs, is_weight, outputs, results_of, type_of
from specc.ir.op import Op
from specc.ir.types import Type

_SHORT = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "int32": "i32"}
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


def type_text(type_: Type) -> str:
    return f"{_SHORT.get(type_.dtype, type_.dtype)}[{type_.extent or type_.capacity}, {type_.width}]"


def graph_text(graph: Graph) -> str:
    """A line for each input, call and result. In a formula, `$i` is operand `i`."""
    names = {node: name for name, node in inputs(graph).items()}
    lines = [f"input {name}: {type_text(type_of(node))}" for node, name in names.items()]

    def spelled(value: Any) -> str:
        if isinstance(value, Node):
            return f"{value.target}: {type_text(type_of(value))}" if is_weight(value) else names[value]
        if not isinstance(value, list | tuple):
            return repr(value)
        if not value or value[0] not in (*UNARY, *BINARY, "where", "operand"):
            return f"[{', '.join(map(spelled, value))}]"
        function, *parts = value[0], *map(spelled, value[1:])
        if function in _SIGNS:
            return f"({parts[0]} {_SIGNS[function]} {parts[1]})"
        return f"${parts[0]}" if function == "operand" else f"{function}({', '.join(parts)})"

    first = len(names)
    for node in (each for each in graph.nodes if isinstance(each.target, Op)):
        results = results_of(node)
        for each in results:
            names[each] = f"%{len(names) - first}"
        made = ", ".join(f"{names[each]}: {type_text(type_of(each))}" for each in results)
        lines.append(f"{made} = {node.target.__name__}({', '.join(map(spelled, node.args))})")
    lines += [f"result {name} = {spelled(node)}" for name, node in outputs(graph).items()]
    return "\n".join(lines) + "\n"
