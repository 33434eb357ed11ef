"""Replaces each composite op that a back end has no kernel for by the ops that define it."""

from collections.abc import Container
from typing import Any

from torch.fx import Graph, Node

from specc.ir.graph import call, maker_of, remove_dead_nodes, results_of
from specc.ir.op import Op
from specc.ir.program import Program


def decompose(program: Program, kept: Container[Op] = ()) -> Program:
    """Returns a copy. Each new call names the composite that it came from in `meta["part_of"]`."""
    entries = {name: Graph() for name in program.entries}
    for name, graph in entries.items():
        graph.output(graph.graph_copy(program.entries[name], {}))
        for node in list(graph.nodes):
            if isinstance(node.target, Op) and node.target.is_composite and node.target not in kept:
                _replace(node, node.target, kept)
        remove_dead_nodes(graph)
    return Program(entries, program.schedules, program.drafter)


def _replace(node: Node, whole: Op, kept: Container[Op]) -> None:
    def add(part: Op, *arguments: Any) -> Any:
        if part.is_composite and part not in kept:
            return part.definition(*arguments, call=add)
        results = call(node.graph, part, *arguments)
        maker_of(_listed(results)[0]).meta.update(part_of=whole, drafting=node.meta.get("drafting", False))
        return results

    with node.graph.inserting_before(node):
        for old, new in zip(results_of(node), _listed(add(whole, *node.args)), strict=True):
            old.replace_all_uses_with(new)


def _listed(results: Node | tuple[Node, ...]) -> tuple[Node, ...]:
    return results if isinstance(results, tuple) else (results,)
