"""Turns each call of a program into a launch, and each different call into a kernel."""

from collections.abc import Hashable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch.fx import Graph, Node

import specc.codegen.tvm.kernels  # noqa: F401  (fills EMITTERS)
from specc.codegen.layout import ALIGNMENT, lay_out, pitch_of
from specc.codegen.lowered import Lowered, multiplied
from specc.codegen.memory import Place, plan_memory
from specc.codegen.tvm.builder import equal
from specc.codegen.tvm.isa import Isa
from specc.codegen.tvm.kernel import EMITTERS, Kernel, Library, Shape
from specc.codegen.tvm.link import LIBRARY_FILE, link
from specc.codegen.weight_file import WeightFile
from specc.ir import ops
from specc.ir.graph import is_weight, results_of, type_of, weight_of
from specc.ir.op import Op
from specc.ir.program import Program

# The argument of each op that may be stored in panels.
_MATRICES = {ops.linear: 1, ops.routed_linear: 1, ops.lookup: 0}


def lower(program: Program, isa: Isa, folder: Path, weights: WeightFile | None = None) -> Lowered:
    """Programs that are given the same `weights` share one file."""
    lowering = _Lowering(program, isa, weights or WeightFile())
    entries = {name: lowering.launches(graph) for name, graph in program.entries.items()}
    library = lowering.library
    link(library, folder / LIBRARY_FILE)
    plan = lowering.layout.describe(lowering.arena_bytes + 2 * ALIGNMENT) | {
        "library": LIBRARY_FILE,
        "cpu_features": list(isa.features),
        "private_bytes": library.private_bytes,
        "shared_bytes": library.shared_bytes,
        "entries": entries,
    }
    return Lowered(plan, lowering.weights)


class _Lowering:
    def __init__(self, program: Program, isa: Isa, weights: WeightFile) -> None:
        self.layout, self.library, self.weights = lay_out(program), Library(isa), weights
        self.arena_bytes = self.layout.end
        self._kernels: dict[Hashable, str] = {}
        self._multiplied = {weight for graph in program.entries.values() for weight, _ in multiplied(graph)}

    def launches(self, graph: Graph) -> list[dict[str, Any]]:
        memory = plan_memory(graph, self.layout)
        self.arena_bytes = max(self.arena_bytes, memory.end)
        steps = (node for node in graph.nodes if isinstance(node.target, Op) and node not in memory.views)
        return [self._launch(node, memory.places) for node in steps]

    def _launch(self, node: Node, places: dict[Node, Place]) -> dict[str, Any]:
        op: Any = node.target
        results = [each for i, each in enumerate(results_of(node)) if i not in op.updates]
        operands: list[list[Any]] = []

        def described(argument: Any, may_be_panels: bool = False) -> Hashable:
            if isinstance(argument, list | tuple):
                return tuple(described(each, may_be_panels) for each in argument)
            if not isinstance(argument, Node):
                return argument
            type_ = type_of(argument)
            in_panels = may_be_panels and is_weight(argument) and weight_of(argument) in self._multiplied
            if is_weight(argument):
                place = Place("weights", self.weights.offset(weight_of(argument), in_panels), pitch_of(type_))
            else:
                place = places[argument]
            operands.append([place.space, place.offset, self.layout.counts.get(type_.extent or "", 0)])
            return Shape(type_.capacity, type_.width, place.pitch, type_.dtype, not type_.extent, in_panels)

        matrices = _MATRICES.get(op)
        shapes = (*map(described, results), *(described(x, i == matrices) for i, x in enumerate(node.args)))
        return {
            "kernel": self._kernel(op, shapes),
            "gate": self.layout.counts[_gate(node, results)],
            "operands": operands,
            "drafting": node.meta.get("drafting", False),
        }

    def _kernel(self, op: Op, shapes: tuple[Hashable, ...]) -> str:
        if (op, shapes) not in self._kernels:
            name = self._kernels[op, shapes] = f"{op.__name__}_{len(self._kernels)}"
            kernel = self.library.functions[name] = Kernel(name, self.library)

            def bound(part: Any) -> Any:
                if isinstance(part, Shape):
                    return kernel.operand(part)
                return tuple(map(bound, part)) if isinstance(part, tuple) else part

            operands, emitter = bound(shapes), EMITTERS[op]
            with kernel.when(equal(kernel.thread, 0)) if emitter.is_serial else nullcontext():
                emitter.write(kernel, *operands)
        return self._kernels[op, shapes]


def _gate(node: Node, results: list[Node]) -> str:
    """The extent whose being empty lets the launch be skipped. One that counts new rows always runs."""
    read = [type_of(each).extent for each in node.all_input_nodes]
    if results:
        made = type_of(results[0]).extent
        return made if made and made in read else "sequences"
    return next(extent for extent in read if extent and extent not in ("pages", "sequences"))
