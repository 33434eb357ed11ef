"""For a GPU, where a pick needs every block of its head to have ended, and so a launch of its own."""

from torch.fx import Graph, Node

from specc.ir import ops
from specc.ir.graph import arguments, call, calls, remove_dead_nodes, results_of
from specc.ir.program import Program


def split_composites(program: Program) -> tuple[Program, list[tuple[Node, Node]]]:
    """Also returns each head and its pick, which may still share work."""
    entries, pairs = {name: Graph() for name in program.entries}, list[tuple[Node, Node]]()
    for name, graph in entries.items():
        graph.output(graph.graph_copy(program.entries[name], {}))
        for node in [*calls(graph, ops.head_and_pick), *calls(graph, ops.pick_among)]:
            is_head = node.target is ops.head_and_pick
            maker, count = (ops.linear, 4) if is_head else (ops.spread, 3)
            with graph.inserting_before(node):
                logits = call(graph, maker, *node.args[:count])
                tokens, confidences = call(graph, ops.pick, logits, *node.args[count:])
            pick = arguments(tokens)[0]
            logits.meta["drafting"] = pick.meta["drafting"] = node.meta.get("drafting", False)
            pairs += [(logits, pick)] * is_head
            results = (logits, tokens) if is_head else (tokens, confidences)
            for old, new in zip(results_of(node), results, strict=True):
                old.replace_all_uses_with(new)
        remove_dead_nodes(graph)
    return Program(entries, program.schedules), pairs
