"""Gives every value of a graph a fixed place, so that a round allocates nothing."""

import bisect
from dataclasses import dataclass, replace

from torch.fx import Graph, Node

from specc.codegen.plan.layout import ALIGNMENT, Layout, bytes_of, first_version, pitch_of
from specc.ir import ops
from specc.ir.graph import arguments, inputs, is_call, is_weight, outputs, results_of, type_of
from specc.ir.op import Op
from specc.ir.types import ITEM_BYTES
from specc.runtime.artifact.plan import STATE_SPACES


@dataclass(frozen=True)
class Place:
    space: str  # "arena", "weights", or that of a kind of state
    offset: int  # in bytes
    pitch: int  # elements from one row to the next


@dataclass(frozen=True)
class MemoryPlan:
    places: dict[Node, Place]
    views: set[Node]  # slices that lie inside their source, and need no launch
    end: int


def plan_memory(graph: Graph, layout: Layout) -> MemoryPlan:
    """A value's bytes are reused after its last reader. A call's results never overlap its arguments."""
    places: dict[Node, Place] = {}
    for name, node in [*inputs(graph).items(), *outputs(graph).items()]:
        space = STATE_SPACES.get(str(type_of(node).extent), "arena")
        offsets = layout.state if name in layout.state else layout.buffers
        places[first_version(node)] = Place(space, offsets[name], pitch_of(type_of(node)))
    views = {node for node in graph.nodes if node not in places and can_be_a_view(node)}

    def owner(node: Node) -> Node:
        return owner(arguments(node)[0]) if node in views else first_version(node)

    steps = [node for node in graph.nodes if isinstance(node.target, Op)]
    touched = {
        step: [owner(each) for each in (*results_of(step), *step.all_input_nodes) if not is_weight(each)]
        for step in steps
    }
    last_uses = {value: step for step in steps for value in touched[step]}
    arena, held = _Arena(layout.end), dict[Node, tuple[int, int]]()
    for step in steps:
        for value in results_of(step):
            if value in views:
                source, start = places[arguments(value)[0]], arguments(value)[1]
                places[value] = replace(source, offset=source.offset + start * ITEM_BYTES["float32"])
            elif first_version(value) in places:
                places[value] = places[first_version(value)]
            else:
                held[value] = arena.take(bytes_of(type_of(value)))
                places[value] = Place("arena", held[value][0], pitch_of(type_of(value)))
        for value in touched[step]:
            if last_uses[value] is step and value in held:
                arena.give_back(held.pop(value))
    return MemoryPlan(places, views, arena.end)


def can_be_a_view(node: Node) -> bool:
    is_slice = is_call(node, ops.slice_columns) and type_of(arguments(node)[0]).dtype == "float32"
    return is_slice and arguments(node)[1] * ITEM_BYTES["float32"] % ALIGNMENT == 0


class _Arena:
    """First fit, which keeps reusing the lines that are already in the cache."""

    def __init__(self, start: int) -> None:
        self._start = self.end = start
        self._taken: list[tuple[int, int]] = []

    def take(self, size: int) -> tuple[int, int]:
        offset = self._start
        for start, stop in self._taken:
            if start - offset >= size:
                break
            offset = stop
        bisect.insort(self._taken, (offset, offset + size))
        self.end = max(self.end, offset + size)
        return offset, offset + size

    def give_back(self, span: tuple[int, int]) -> None:
        self._taken.remove(span)
