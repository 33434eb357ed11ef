"""Finds the residual stream from the shape of the graph alone."""

from torch.fx import Graph, Node

from specc.ir import ops
from specc.ir.formulas import operand
from specc.ir.graph import arguments, inputs, is_call, type_of


def residual_stream(graph: Graph) -> list[Node]:
    """The state on entry to each layer, then the last layer's output. Run it before any fusion.

    Between layers one value carries all that is known about a token, and a layer's input is the last
    such value before its attention.
    """
    dependent = {inputs(graph)["tokens"]: None}
    for node in graph.nodes:
        if node.op == "call_function" and any(source in dependent for source in node.all_input_nodes):
            dependent[node] = None
    last_readers = {source: node for node in dependent for source in node.all_input_nodes}
    live: set[Node] = set()
    states: list[Node] = []
    sole = last_sum = None
    for node in dependent:
        live = {value for value in live if last_readers.get(value) is not node}
        if type_of(node).extent != "pages":
            live.add(node)
        if is_call(node, ops.attention):
            last_sum = None
            if sole is not None and sole not in states:
                states.append(sole)
        elif live == {node}:
            sole = node
            if _is_sum(node) and all(source in dependent for source in node.all_input_nodes):
                last_sum = node
    return states + ([last_sum] if last_sum else [])


def _is_sum(node: Node) -> bool:
    return is_call(node, ops.pointwise) and arguments(node)[0] == ("add", operand(0), operand(1))
