"""Building, reading and checking typed graphs."""

import operator
from collections.abc import Mapping
from typing import Any, TypeGuard

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from specc.ir.op import Op
from specc.ir.types import Type
from specc.ir.weights import Weight


def type_of(node: Node) -> Type:
    return node.meta["type"]


def weight_of(node: Node) -> Weight:
    return node.meta["weight"]


def arguments(node: Node) -> Any:
    return node.args


def is_call(node: object, op: Op) -> TypeGuard[Node]:
    return isinstance(node, Node) and node.target is op


def is_weight(node: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and node.op == "get_attr"


def calls(graph: Graph, op: Op) -> list[Node]:
    return [node for node in graph.nodes if node.target is op]


def inputs(graph: Graph) -> dict[str, Node]:
    return {str(node.target): node for node in graph.nodes if node.op == "placeholder"}


def outputs(graph: Graph) -> dict[str, Node]:
    return dict(arguments(graph.output_node())[0])


def results_of(node: Node) -> list[Node]:
    """A call's values. The parts of one with several are all kept, read or not, since it writes them all."""
    return (
        [node]
        if isinstance(node.meta["type"], Type)
        else sorted(node.users, key=lambda part: arguments(part)[1])
    )


def maker_of(value: Node) -> Any:
    """The call that a value is a result of."""
    return value.args[0] if value.target is operator.getitem else value


def matrices_of(node: Node) -> dict[Node, float]:
    """A call's weight matrices, and the part of each that one row is multiplied by: 0 if it is looked up."""
    if not isinstance(node.target, Op) or node.target.matrix is None:
        return {}
    given = arguments(node)[node.target.matrix.place]
    return dict.fromkeys(
        [given] if isinstance(given, Node) else given, node.target.matrix.share(*_types_of(node.args))
    )


def add_input(graph: Graph, name: str, type_: Type) -> Node:
    """The input of that name, declared on first use."""
    for node in graph.find_nodes(op="placeholder"):
        if node.target == name:
            return node
    with graph.inserting_before(None):
        node = graph.create_node("placeholder", name)
    node.meta["type"] = type_
    return node


def add_weight(graph: Graph, weight: Weight) -> Node:
    node = graph.create_node("get_attr", weight.name)
    node.meta.update(type=weight.type, weight=weight)
    return node


def _types_of(args: Any) -> Any:
    return map_arg(args, lambda node: node.meta["type"])


def call(graph: Graph, op: Op, *args: Any) -> Any:
    """Adds a call; returns its node, or a tuple of nodes if the op has several results."""
    node = graph.create_node("call_function", op, args, name=op.__name__)
    node.meta["type"] = result = op.result_type(*_types_of(args))
    if op.row_bound:
        node.meta["row_bound"] = op.row_bound(*args)  # now, since a back end may rewrite the arguments
    if isinstance(result, Type):
        return node
    parts = tuple(graph.call_function(operator.getitem, (node, i)) for i in range(len(result)))
    for part, type_ in zip(parts, result, strict=True):
        part.meta["type"] = type_
    return parts


def copy_node(graph: Graph, node: Node, copies: Mapping[Node, Any]) -> Any:
    """Repeats `node` in `graph` on the copies of its arguments, which may have other extents."""
    if is_weight(node):
        return add_weight(graph, weight_of(node))
    args: Any = map_arg(node.args, copies.__getitem__)
    if isinstance(node.target, Op):
        return call(graph, node.target, *args)
    return args[0][args[1]]


def inline(graph: Graph, callee: Graph, values: Mapping[str, Node]) -> dict[str, Node]:
    """Copies `callee` into `graph`. Inputs that `values` lacks become inputs of `graph`."""
    copies: dict[Node, Any] = {}
    for node in callee.nodes:
        if node.op == "placeholder":
            name = str(node.target)
            copies[node] = values[name] if name in values else add_input(graph, name, type_of(node))
        elif node.op != "output":
            copies[node] = copy_node(graph, node, copies)
    return {name: copies[node] for name, node in outputs(callee).items()}


def remove_dead_nodes(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if isinstance(node.meta.get("type"), tuple) and not any(part.users for part in node.users):
            for part in list(node.users):
                graph.erase_node(part)
        if not node.users and node.op != "output" and node.target is not operator.getitem:
            graph.erase_node(node)


def verify(graph: Graph) -> None:
    """Raises ValueError unless the graph is in order, well typed and safe to update in place."""
    order = {node: number for number, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if any(order[source] >= order[node] for source in node.all_input_nodes):
            raise ValueError(f"{node} reads a value that is made after it")
        if not isinstance(node.target, Op):
            continue
        if node.target.result_type(*_types_of(node.args)) != node.meta["type"]:
            raise ValueError(f"the type of {node} does not follow from its arguments")
        extents = {type_of(source).extent for source in node.all_input_nodes} - {None}
        if node.target.row_wise and len(extents) != 1:
            raise ValueError(f"{node} is row-wise, yet its operands have the extents {extents}")
        if {type_of(each).extent for each in results_of(node)} - extents - {
            None
        } and not node.target.row_bound:
            raise ValueError(f"{node} makes new rows, yet its op has no row_bound")
        for position in node.target.updates.values():
            superseded = arguments(node)[position]
            if any(order[reader] > order[node] for reader in superseded.users):
                raise ValueError(f"{superseded} is read after {node} has superseded it")
