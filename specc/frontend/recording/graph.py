"""Builds the graph of a tape, and binds its constants."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from specc.frontend.exported import Exported
from specc.frontend.recording.shapes import SymbolicShapes, op_named
from specc.frontend.recording.tape import CONSTANT, INPUT, Size, Tape, TapeStep


def sym_size() -> None:
    """Marks a node that is a size. As for `aten.sym_size`, its value is the expression in `meta["val"]`."""


def to_exported(tape: Tape, shapes: SymbolicShapes, constants: Iterable[Tensor], name: str) -> Exported:
    """Each input's name is its role. The `constants` are in the order of their steps."""
    graph, values = Graph(), list[Node]()
    given: dict[str, dict[Node, str]] = {INPUT: {}, CONSTANT: {}}

    def add(target: Any, value: Any, args: Any = (), kwargs: Any = None, module: str = "") -> Node:
        kind = "placeholder" if isinstance(target, str) else "call_function"
        node = graph.create_node(kind, target, args, kwargs, name=f"value{len(graph.nodes)}")
        node.meta.update(val=value, nn_module_stack={module: (module, "")})
        return node

    @functools.cache
    def size(expression: Size) -> Node | int:
        return expression if isinstance(expression, int) else add(sym_size, shapes.size(expression))

    def results_of(step: TapeStep) -> list[Node]:
        call, operands = step.call, iter(step.operands)
        results = list(map(shapes.prototype, call.results))
        if call.op in given:
            given[call.op][node := add(call.op, results[0])] = step.name
            return [node]
        arguments = shapes.decode(call, lambda _: values[next(operands)], size)
        node = add(op_named(call.op), results if call.returns_list else results[0], *arguments, step.name)
        if not call.returns_list:
            return [node]
        return [add(operator.getitem, each, (node, i), module=step.name) for i, each in enumerate(results)]

    for step in tape.steps:
        values += results_of(step)
    bound = dict(zip(given[CONSTANT], map(torch.Tensor.detach, constants), strict=True))
    results = [values[number] for number in tape.results]
    return Exported(name, graph, bound, given[INPUT], results, frozenset({shapes.symbol}), shapes.longest())
