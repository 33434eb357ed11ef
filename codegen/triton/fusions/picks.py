"""Sampling with fewer passes over the vocabulary."""

from typing import Any

from torch.fx import Graph, Node

from specc.codegen.plan.calls import Number
from specc.codegen.triton.fusions.matmuls import TABLES
from specc.codegen.triton.fusions.nodes import insert_call, set_argument
from specc.codegen.triton.source import traits_of
from specc.ir import ops
from specc.ir.graph import arguments, calls, inputs, is_call, is_weight, type_of
from specc.ir.ops.round.sampling import pick_type

_FOLLOWS_HEAD, _AHEAD = 11, 13  # further arguments of `pick`


def pick_from_tiles(graph: Graph) -> None:
    """The head finds each tile's best token, and stores a row's logits only if its options read them."""
    named = inputs(graph)
    for pick in calls(graph, ops.pick):
        if pick.meta.get("part_of") is ops.head_and_pick:
            tables = tuple(named[name] for name in ("scored", "rows", "sequences", "sampling"))
            set_argument(arguments(pick)[0], TABLES, tables)
            set_argument(pick, _FOLLOWS_HEAD, True)


def share_step_kernels(graph: Graph) -> None:
    """The number of a draft step is given at launch, so all steps share their kernels."""
    for node in graph.nodes:
        if (place := traits_of(node).launch_number) is not None:
            set_argument(node, place, Number(arguments(node)[place]))


def pick_blocks_ahead(graph: Graph) -> None:
    """A block drafter's slots are all sampled in one launch, and each step copies its own result.

    Only penalties depend on the drafts before, so a sequence that has any still samples step by step.
    """
    ahead: dict[object, tuple[Node, list[Node]]] = {}
    for pick in calls(graph, ops.pick):
        taken, rows, *tables = arguments(pick)
        spreading: tuple[Any, ...] = ()
        if is_call(taken, ops.spread) and is_weight(arguments(taken)[1]):
            taken, spreading = arguments(taken)[0], arguments(taken)[1:]
        if tables[-1] is not None or taken.meta.get("part_of") is not ops.take_rows:
            continue
        (logits,), found, _ = arguments(taken)
        if not is_call(found, ops.find_rows) or arguments(found)[::2] != (rows, 0):
            continue
        slots = arguments(found)[1]
        if (key := (logits, slots, spreading[1:], *(each.target for each in spreading[:1]))) not in ahead:
            if spreading and spreading[0] > found:
                found.prepend(spreading[0])
            # Before the step's own kernels if it can be, so that they stay neighbours.
            start = found if all(x < found for x in (logits, *tables[:-2])) else pick
            if spreading:
                (logits,) = insert_call(
                    start, ops.spread, (logits, *spreading), [type_of(logits).floats(spreading[1])]
                )
            given = logits, slots, *tables, None, True
            ahead[key] = logits, insert_call(start, ops.pick, given, pick_type(type_of(logits), None))
        pick.update_arg(0, ahead[key][0])
        set_argument(pick, _AHEAD, (found, *ahead[key][1]))
