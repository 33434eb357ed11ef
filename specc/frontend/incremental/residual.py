"""Finds the residual stream from the shape of the graph."""

import re

from torch.fx import Graph, Node

from specc.ir import ops
from specc.ir.formulas import operand
from specc.ir.graph import arguments, calls, inputs, is_call
from specc.ir.ops.model.recurrent import RECURRENT_OPS
from specc.ir.types import Type


def mark_module(graph: Graph, source: Node) -> None:
    """Gives the newest nodes the path of the module that ran `source`, of which they were made."""
    paths = [path for path, _ in (source.meta.get("nn_module_stack") or {}).values()]
    for node in reversed(graph.nodes):
        if "module" in node.meta:
            return
        node.meta["module"] = paths[-1] if paths else ""


def residual_stream(graph: Graph) -> list[Node]:
    """The state on entry to each layer, then the last layer's output. Run it before any fusion.

    Between layers one value carries all that is new about a token, and a layer's input is the last
    such value before it starts. A value that outlives two starts is a side input, not the state.
    """
    starts = _layer_starts(graph)
    depths, depth = {inputs(graph)["tokens"]: 0}, 0  # of the values that depend on the tokens
    for node in graph.nodes:
        if node.op == "call_function" and any(source in depths for source in node.all_input_nodes):
            depths[node] = depth = depth + (node in starts)
    last_readers = {source: node for node in depths for source in node.all_input_nodes}
    live: set[Node] = set()
    states: list[Node] = []
    sole = last_sum = None
    for node in depths:
        live = {value for value in live if last_readers.get(value, node) is not node}
        is_state = isinstance(type_ := node.meta["type"], Type) and type_.is_state
        if not is_state and depths[last_readers.get(node, node)] - depths[node] < 2:
            live.add(node)
        if node in starts:
            last_sum = None
            if sole is not None and sole not in states:
                states.append(sole)
        elif len(live) == 1:
            (sole,) = live
            is_join = _is_sum(node) and all(source in depths for source in node.all_input_nodes)
            if sole is node and (is_join or _rescales(node, last_sum)):
                last_sum = node
    return states + ([last_sum] if last_sum else [])


def _layer_starts(graph: Graph) -> set[Node]:
    """A call early in each layer: its attention.

    A hybrid's layer may join positions three times or never, so there it is the first matmul of each member
    of the model's list of layers.
    """
    mixers = [node for node in graph.nodes if node.target in (ops.attention, *RECURRENT_OPS)]
    members = [_list_member(node) for node in mixers]
    if all(is_call(node, ops.attention) for node in mixers) or not all(members):
        return set(mixers)
    lists, firsts = {member[0] for member in members}, dict[tuple[str, ...], Node]()
    for node in calls(graph, ops.linear):
        if (member := _list_member(node)) and member[0] in lists:
            firsts.setdefault(member, node)
    return set(firsts.values())


def _list_member(node: Node) -> tuple[str, ...]:
    """The outermost list of modules that the node was made in, and the place there."""
    found = re.match(r"(.*?\.)??(\d+)(?:\.|$)", node.meta.get("module", ""))
    return found.groups("") if found else ()


def _is_sum(node: Node) -> bool:
    return is_call(node, ops.pointwise) and arguments(node)[0] == ("add", operand(0), operand(1))


def _rescales(node: Node, value: Node | None) -> bool:
    is_unary = is_call(node, ops.pointwise) and list(arguments(node)[1]) == [value]
    return (
        is_unary
        and arguments(node)[0][:2] == ("mul", operand(0))
        and isinstance(arguments(node)[0][2], float)
    )
