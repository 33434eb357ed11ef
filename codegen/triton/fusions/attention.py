"""The launches around attention and the KV cache."""

from collections import defaultdict

from torch.fx import Graph, Node

from specc.codegen.triton.fusions.nodes import KernelOp, insert_call, set_argument
from specc.codegen.triton.kernels.attention import PLAN_WIDTH
from specc.codegen.triton.tiles import Tuning, attention_tile
from specc.ir import ops
from specc.ir.graph import arguments, calls, is_call, type_of
from specc.ir.op import Op

_PLAN = KernelOp("plan_attention")


def fold_head_norms(graph: Graph) -> None:
    """A head's norm joins its RoPE."""
    for rope in calls(graph, ops.rope):
        x, cos, _ = arguments(rope)
        if is_call(x, ops.norm) and len(x.users) == 1 and arguments(x)[1] == type_of(cos).width:
            rope.update_arg(0, arguments(x)[0])
            set_argument(rope, 3, arguments(x)[2:])


def rotate_into_cache(graph: Graph) -> None:
    """The keys' RoPE joins their write to the cache."""
    for write in calls(graph, ops.write_cache):
        rope, heads = arguments(write)[1], arguments(write)[5]
        if is_call(rope, ops.rope) and len(rope.users) == 1 and heads.key_width == heads.value_width:
            write.update_arg(1, arguments(rope)[0])
            set_argument(write, 6, arguments(rope)[1:])


def plan_once(graph: Graph, architecture: str, tuning: Tuning) -> None:
    """Layers that tile the same rows alike share one list of tiles.

    It is made as soon as the rows are, so the cache's write lies between it and any attention.
    """
    plans: dict[object, Node] = {}
    for node in calls(graph, ops.attention):
        queries, cache, rows, page_table, spec, *per_head = arguments(node)
        tile = attention_tile(
            type_of(queries).width,
            type_of(cache),
            type_of(page_table).width,
            spec,
            architecture,
            tuning,
        )
        if (key := (rows, tile.rows, tile.chunk, tile.parts, tile.few)) not in plans:
            first = next(each for each in graph.nodes if isinstance(each.target, Op) and each > rows)
            (plans[key],) = insert_call(first, _PLAN, key, [type_of(rows).integers(PLAN_WIDTH.value)])
        node.args = queries, cache, rows, page_table, spec, plans[key], *per_head


def move_all_caches_at_once(graph: Graph) -> None:
    alike = defaultdict[object, list[Node]](list)
    for node in calls(graph, ops.move_entries):
        alike[type_of(node), node.args[1:3]].append(node)
    for nodes in alike.values():
        places = range(len(nodes))
        given = *(each.args[0] for each in nodes), *nodes[0].args[1:]
        op = KernelOp("move_entries", dict(zip(places, places, strict=True)))
        for old, new in zip(nodes, insert_call(nodes[0], op, given, [*map(type_of, nodes)]), strict=True):
            old.replace_all_uses_with(new)
