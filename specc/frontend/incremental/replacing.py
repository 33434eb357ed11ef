"""Copies a captured graph with some of its calls replaced."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from specc.frontend.exported import Exported, op_name


def with_replaced(exported: Exported, calls: Mapping[Node, tuple[Any, tuple[Any, ...]]]) -> Exported:
    """`calls` has a node's new target and arguments. Calls that are equal afterwards become one."""
    if not calls:
        return exported
    graph, copies, made = Graph(), dict[Node, Node](), dict[Hashable, Node]()
    for node in (each for each in exported.graph.nodes if each.op != "output"):
        target, args, kwargs = (*calls[node], {}) if node in calls else (node.target, node.args, node.kwargs)
        args, kwargs = map_arg((args, kwargs), copies.__getitem__)
        is_call = node.op == "call_function" and op_name(node) != "sym_size"
        if (key := (target, repr((args, kwargs))) if is_call else node) not in made:
            made[key] = graph.create_node(node.op, target, args, dict(kwargs), node.name)
            made[key].meta = node.meta
        copies[node] = made[key]
    return replace(
        exported,
        graph=graph,
        constants={copies[node]: value for node, value in exported.constants.items()},
        roles={copies[node]: role for node, role in exported.roles.items()},
        results=[copies[node] for node in exported.results],
    )
