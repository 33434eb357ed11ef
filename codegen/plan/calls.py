"""A program's calls with their operands placed in memory: what every native back end starts from."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from specc.codegen.plan.layout import ALIGNMENT, lay_out, pitch_of
from specc.codegen.plan.lowered import multiplied
from specc.codegen.plan.memory import MemoryPlan, Place, plan_memory
from specc.codegen.weights.file import WeightFile
from specc.ir.graph import is_weight, results_of, type_of, weight_of
from specc.ir.op import Op, RowBound
from specc.ir.program import Program
from specc.ir.schemes import is_quantized
from specc.runtime.artifact.plan import STATE_SPACES, LaunchPlan


@dataclass(frozen=True)
class Shape:
    """All that a kernel's code may assume about an operand."""

    capacity: int
    width: int
    pitch: int
    dtype: str
    is_weight: bool = False
    is_tiled: bool = False


@dataclass(frozen=True)
class Number:
    """An argument that is given at launch, so that calls that differ in it share a GPU's kernel."""

    value: int


@dataclass(frozen=True)
class Operand:
    space: str
    offset: int
    count: int  # where its number of rows is, in the arena


@dataclass(frozen=True)
class Call:
    """`shapes` is the new results and then the arguments, with a `Shape` for each value.

    `operands` places those values, in the same order. The call is skipped while `gate` has no rows.
    """

    shapes: tuple[Hashable, ...]
    operands: list[Operand]
    gate: str
    is_drafting: bool


class Placement:
    def __init__(
        self, program: Program, weights: WeightFile, tiled: Callable[[str], bool] = lambda dtype: False
    ) -> None:
        """Matrices of the `tiled` precisions are stored as the back end's matmul reads them."""
        self.layout, self.weights = lay_out(program), weights
        graphs = program.entries.values()
        self._memory: dict[Graph, MemoryPlan] = {graph: plan_memory(graph, self.layout) for graph in graphs}
        nodes = (node for graph in graphs for node in graph.nodes)
        self._tiled, self._multiplied = tiled, {weight for node in nodes for weight, _ in multiplied(node)}

    def describe(self) -> LaunchPlan:
        return self.layout.describe(max(memory.end for memory in self._memory.values()) + 2 * ALIGNMENT)

    def steps(self, graph: Graph) -> list[Node]:
        views = self._memory[graph].views
        return [node for node in graph.nodes if isinstance(node.target, Op) and node not in views]

    def call(self, node: Node) -> Call:
        op: Any = node.target
        operands: list[Operand] = []
        matrix_place = op.matrix.place if op.matrix else None

        def described(argument: Any, is_matrix: bool = False) -> Hashable:
            if isinstance(argument, list | tuple):
                return tuple(described(each, is_matrix) for each in argument)
            if isinstance(argument, Number):
                operands.append(Operand("number", argument.value, 0))
                return Shape(1, 1, 1, "number")
            if not isinstance(argument, Node):
                return argument
            type_ = type_of(argument)
            is_tiled = False
            if is_weight(argument):
                is_read_so = is_quantized(type_.dtype) or (
                    is_matrix and weight_of(argument) in self._multiplied
                )
                is_tiled = is_read_so and self._tiled(type_.dtype)
                place = Place("weights", self.weights.offset(weight_of(argument), is_tiled), pitch_of(type_))
            else:
                place = self._memory[argument.graph].places[argument]
            operands.append(Operand(place.space, place.offset, self.layout.counts.get(type_.extent or "", 0)))
            return Shape(type_.capacity, type_.width, place.pitch, type_.dtype, not type_.extent, is_tiled)

        numbered = enumerate(node.args)
        shapes = (
            *map(described, new_results(node)),
            *(described(x, i == matrix_place) for i, x in numbered),
        )
        return Call(shapes, operands, gate_of(node), node.meta.get("drafting", False))


def bind(shapes: Any, operand: Any) -> Any:
    """`shapes` with `operand(shape)` for each `Shape`, called in the order of a call's operands."""
    if isinstance(shapes, Shape):
        return operand(shapes)
    return tuple(bind(each, operand) for each in shapes) if isinstance(shapes, tuple) else shapes


def new_results(node: Node) -> list[Node]:
    op: Any = node.target
    return [each for i, each in enumerate(results_of(node)) if i not in op.updates]


def row_bounds(program: Program) -> dict[str, RowBound]:
    """For each dynamic dimension that an op makes. The host gives the others."""
    return {
        str(type_of(new_results(node)[0]).extent): node.meta["row_bound"]
        for graph in program.entries.values()
        for node in graph.nodes
        if "row_bound" in node.meta
    }


def gate_of(node: Node) -> str:
    """A call that counts new rows always runs, or its count would be stale."""
    read = [type_of(each).extent for each in node.all_input_nodes]
    if results := new_results(node):
        made = type_of(results[0]).extent
        return made if made and made in read else "sequences"
    return next(extent for extent in read if extent and extent not in (*STATE_SPACES, "sequences"))
