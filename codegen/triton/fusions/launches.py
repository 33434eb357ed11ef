"""Neighbouring kernels that have a block for each of the same rows become one launch."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from specc.codegen.plan.calls import gate_of, new_results
from specc.codegen.plan.memory import can_be_a_view
from specc.codegen.triton.fusions.nodes import KernelOp, insert_call
from specc.codegen.triton.source import traits_of
from specc.ir.graph import maker_of, results_of, type_of
from specc.ir.op import Op

_MOST_MEMBERS = 8


@dataclass(frozen=True)
class Made:
    """Stands for one of a merged launch's new results."""

    number: int


def merge_row_kernels(graph: Graph) -> None:
    groups: list[list[Node]] = [[]]
    for node in [each for each in graph.nodes if isinstance(each.target, Op)]:
        if can_be_a_view(node) and not _follows(node, groups[-1]):
            continue
        if not _may_join(node, groups[-1]):
            groups.append([])
        groups[-1].append(node)
    for group in groups:
        if len(group) > 1:
            _merge(group)


def _may_join(node: Node, group: list[Node]) -> bool:
    if not 0 < len(group) < _MOST_MEMBERS or _placement(node) != _placement(group[0]):
        return False
    if _follows(node, group):
        last: Any = group[-1].target
        return last.__name__ in traits_of(node).follows and _follows(node, group[-1:])
    return all(traits_of(each).side_by_side for each in (node, *group))


def _placement(node: Node) -> tuple[str, bool]:
    return gate_of(node), node.meta.get("drafting", False)


def _follows(node: Node, group: list[Node]) -> bool:
    return any(maker_of(each) in group for each in node.all_input_nodes)


def _merge(group: list[Node]) -> None:
    """The call's arguments are what it supersedes, and then each member's kind, order and shapes."""
    made = [each for node in group for each in new_results(node)]
    internal: dict[Node, Any] = {value: Made(number) for number, value in enumerate(made)}
    superseded, members = dict[Node, Any](), []
    for number, node in enumerate(group):
        op: Any = node.target
        superseded |= {results_of(node)[result]: node.args[place] for result, place in op.updates.items()}
        given = map_arg((*new_results(node), *node.args), lambda x: internal.get(x, x))
        members.append((op.__name__, _follows(node, group[:number]), given))
    old = [*made, *superseded]
    merged = KernelOp("merged", {len(made) + i: i for i in range(len(superseded))})
    results = insert_call(group[-1], merged, (*superseded.values(), tuple(members)), [*map(type_of, old)])
    for before, after in zip(old, results, strict=True):
        before.replace_all_uses_with(after)
    for node in reversed(group):
        for each in dict.fromkeys([*results_of(node), node]):
            node.graph.erase_node(each)
