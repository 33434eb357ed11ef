"""Moves the KV caches of sliding-window and chunked layers to pages that the engine frees early."""

from collections import defaultdict
from dataclasses import replace

from torch.fx import Node

from specc.ir import ops
from specc.ir.graph import add_input, arguments, is_call, type_of, verify
from specc.ir.program import Program
from specc.ir.signature import Signature
from specc.ir.types import PAGE_SIZE
from specc.runtime.artifact.plan import pages_for_window

# Its place among the arguments.
_PAGE_TABLE: dict[object, int] = {ops.write_cache: 4, ops.attention: 3, ops.move_entries: 2}


def window_caches(program: Program, signature: Signature) -> Program:
    """In place. No kernel changes: they only read another table of pages.

    A cache moves if that at least halves it at the full context. A drafter's stays, as a drafter may have to
    catch up on positions that are long past.
    """
    versions, table = defaultdict[str, list[Node]](list), signature.types()["page_table"]
    for graph in program.entries.values():
        for node in graph.find_nodes(op="placeholder"):
            if type_of(node).extent == "pages" and node.target.startswith("target."):
                versions[node.target] += _versions(node)
    for nodes in versions.values():
        users = [user for node in nodes for user in node.users if user.op != "output"]
        spans = [arguments(each)[4].reach.span for each in users if is_call(each, ops.attention)]
        if not (spans and all(spans) and all(each.target in _PAGE_TABLE for each in users)):
            continue
        if (
            2 * pages_for_window(max(spans), PAGE_SIZE, signature.batch.rows, signature.max_drafts)
            <= table.width
        ):
            for node in nodes:
                node.meta["type"] = replace(type_of(node), extent="window_pages")
            for user in users:
                user.update_arg(_PAGE_TABLE[user.target], add_input(user.graph, "window_table", table))
    for graph in program.entries.values():
        verify(graph)
    return program


def _versions(cache: Node) -> list[Node]:
    updates = [each for each in cache.users if each.target in (ops.write_cache, ops.move_entries)]
    return [cache, *(node for each in updates for node in _versions(each))]
