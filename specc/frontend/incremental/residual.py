"""Finds the residual stream from the shape of the graph alone."""

from torch.fx import Graph, Node

from specc.ir import ops
from specc.ir.formulas import operand
from specc.ir.graph import arguments, inputs, is_call
from specc.ir.types import Type


def residual_stream(graph: Graph) -> list[Node]:
    """The state on entry to each layer, then the last layer's output. Run it before any fusion.

    Between layers one value carries all that is new about a token, and a layer's input is the last
    such value before its attention. A value that outlives two attentions is a side input, not the state.
    """
    depths, depth = {inputs(graph)["tokens"]: 0}, 0  # of the values that depend on the tokens
    for node in graph.nodes:
        if node.op == "call_function" and any(source in depths for source in node.all_input_nodes):
            depths[node] = depth = depth + is_call(node, ops.attention)
    last_readers = {source: node for node in depths for source in node.all_input_nodes}
    live: set[Node] = set()
    states: list[Node] = []
    sole = last_sum = None
    for node in depths:
        live = {value for value in live if last_readers.get(value, node) is not node}
        is_state = isinstance(type_ := node.meta["type"], Type) and type_.extent == "pages"
        if not is_state and depths[last_readers.get(node, node)] - depths[node] < 2:
            live.add(node)
        if is_call(node, ops.attention):
            last_sum = None
            if sole is not None and sole not in states:
                states.append(sole)
        elif len(live) == 1:
            (sole,) = live
            is_join = _is_sum(node) and all(source in depths for source in node.all_input_nodes)
            if sole is node and (is_join or _rescales(node, last_sum)):
                last_sum = node
    return states + ([last_sum] if last_sum else [])


def _is_sum(node: Node) -> bool:
    return is_call(node, ops.pointwise) and arguments(node)[0] == ("add", operand(0), operand(1))


def _rescales(node: Node, value: Node | None) -> bool:
    is_unary = is_call(node, ops.pointwise) and list(arguments(node)[1]) == [value]
    return (
        is_unary
        and arguments(node)[0][:2] == ("mul", operand(0))
        and isinstance(arguments(node)[0][2], float)
    )
