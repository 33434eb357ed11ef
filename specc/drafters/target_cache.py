"""Lets a drafter's attention read the target's KV cache in place of one of its own."""

from collections.abc import Mapping

from torch.fx import Graph, Node

from specc.ir import ops
from specc.ir.attention import KvHeads
from specc.ir.errors import CompileError
from specc.ir.graph import add_input, arguments, calls, outputs, remove_dead_nodes, type_of


def last_writes(target: Graph) -> dict[bool, Node]:
    """The write to the cache of the target's last layer with a window (True), and of its last without."""
    return {
        bool(arguments(each)[4].reach.window): arguments(each)[1] for each in calls(target, ops.attention)
    }


def heads_of(write: Node) -> KvHeads:
    return arguments(write)[-1]


def share_caches(graph: Graph, writes: Mapping[str, Node]) -> None:
    """Where the graph caches the input of one of these names as keys, it reads that write's cache instead."""
    results = outputs(graph)
    for own in calls(graph, ops.write_cache):
        cache, keys = arguments(own)[:2]
        theirs = writes.get(keys.target) if keys.op == "placeholder" else None
        if theirs is None or heads_of(own) != heads_of(theirs):
            raise CompileError("the drafter's heads do not fit the target's KV cache; use its own target")
        shared, *_, pages, _ = arguments(theirs)
        del results[cache.target]
        graph.output_node().args = (results,)
        for reader in list(own.users):
            reader.replace_input_with(own, add_input(graph, shared.target, type_of(shared)))
            reader.replace_input_with(arguments(own)[-2], add_input(graph, pages.target, type_of(pages)))
    remove_dead_nodes(graph)
