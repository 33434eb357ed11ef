"""Calls that share a kernel on a GPU, where a launch costs more than the work of a small one."""

from typing import Any

from torch.fx import Graph, Node

from specc.ir import ops
from specc.ir.graph import arguments, calls, inputs, is_call

# For a node whose launch changes: the node to launch in its place, and that kernel's arguments.
Fusions = dict[Node, tuple[Node, tuple[Any, ...]] | None]


def rope_into_cache(graph: Graph) -> Fusions:
    """The write moves up to the rotation, whose input is then still alive. All that it reads must exist."""
    fusions: Fusions = {}
    for write in calls(graph, ops.write_cache):
        cache, rope, values, *rest = arguments(write)
        if is_call(rope, ops.rope) and len(rope.users) == 1:
            is_view = is_call(values, ops.slice_columns) and arguments(values)[1] % 16 == 0
            needed = (cache, arguments(values)[0] if is_view else values, *rest[:2])
            if all(each < rope for each in needed) and all(
                reader < rope or reader is write for reader in cache.users
            ):
                keys, *angles = arguments(rope)
                fusions |= {rope: (write, (cache, keys, values, *rest, *angles)), write: None}
    return fusions


def head_into_pick(pairs: list[tuple[Node, Node]]) -> Fusions:
    """The head finds each tile's best token, and stores a row's logits only if its options read them."""
    fusions: Fusions = {}
    for head, pick in pairs:
        tables = (inputs(head.graph)[name] for name in ("scored", "rows", "sequences", "sampling"))
        fusions |= {head: (head, (*head.args, *tables)), pick: (pick, (*pick.args, True))}
    return fusions
