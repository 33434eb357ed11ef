"""Builds the launch plan that both GPU back ends emit, and that `runtime/executors/gpu` replays."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from specc.codegen.plan.calls import Call, Placement, row_bounds
from specc.codegen.plan.layout import round_up
from specc.codegen.plan.lowered import Lowered
from specc.ir.graph import results_of, type_of
from specc.ir.op import RowBound
from specc.ir.types import Type
from specc.runtime.artifact.plan import STATE_SPACES, GpuBinary, GpuLaunch, GpuPlan, Grid, GridBound

_UNLIMITED = 1 << 30


@dataclass
class GpuKernel:
    """An argument is ("data", operand), ("count", operand) or ("scratch", name of a region)."""

    name: str
    grid: Grid = field(default_factory=Grid)
    arguments: list[tuple[str, Any]] = field(default_factory=list)
    scratch: dict[str, int] = field(default_factory=dict)  # bytes, zero when the artifact is loaded
    rows: tuple[int, int] = (1, _UNLIMITED)  # the bounds for which it is launched


Writer = Callable[[str, tuple[Hashable, ...]], Sequence[GpuKernel]]


class GpuPlanBuilder:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._written: dict[Hashable, Sequence[GpuKernel]] = {}
        self._entries: dict[str, list[tuple[GpuKernel, Call, str]]] = {}

    def add(self, entry: str, node: Node, kind: str, call: Call, write: Writer) -> None:
        """`write(name, shapes)` makes the kernels of a call that is unlike any before."""
        if (kind, call.shapes) not in self._written:
            self._written[kind, call.shapes] = write(f"{kind}_{len(self._written)}", call.shapes)
        # Rows that cannot exist need no counting either: nothing that would read the count is launched.
        made = (type_of(each).extent for each in results_of(node))
        gate = next((each for each in made if each not in (*STATE_SPACES, "sequences")), None) or call.gate
        self._entries.setdefault(entry, []).extend(
            (each, call, gate) for each in self._written[kind, call.shapes]
        )

    def finish(
        self, architecture: str, binaries: dict[str, dict[str, Any]], starts_early: bool = False
    ) -> Lowered:
        """`binaries` has the fields of each kernel's `GpuBinary`."""
        sizes: dict[str, int] = {}
        for kernel in (each for kernels in self._written.values() for each in kernels):
            sizes |= {name: max(size, sizes.get(name, 0)) for name, size in kernel.scratch.items()}
        regions, scratch_bytes = {}, 0
        for name, size in sizes.items():
            regions[name], scratch_bytes = scratch_bytes, scratch_bytes + round_up(size, 256)

        def address(call: Call, kind: str, which: Any) -> tuple[str, int]:
            if kind == "scratch":
                return kind, regions[which]
            operand = call.operands[which]
            return (operand.space, operand.offset) if kind == "data" else ("arena", operand.count)

        made = row_bounds(self._placement.layout.program)
        entries = {
            name: tuple(
                GpuLaunch(
                    kernel=kernel.name,
                    arguments=tuple(address(call, *each) for each in kernel.arguments),
                    gate=gate,
                    rows=kernel.rows,
                    grid=kernel.grid,
                    drafting=call.is_drafting,
                    skippable=gate == call.gate and gate in made and made[gate].is_often_empty,
                )
                for kernel, call, gate in launches
            )
            for name, launches in self._entries.items()
        }
        graphs = self._placement.layout.program.entries.values()
        types = (node.meta.get("type") for graph in graphs for node in graph.nodes)
        capacities = {
            each.extent: each.capacity for each in types if isinstance(each, Type) and each.capacity
        }
        rules = {extent: made.get(extent, RowBound({extent: 1})) for extent in capacities if extent}
        plan = GpuPlan(
            **vars(self._placement.describe()),
            entries=entries,
            architecture=architecture,
            kernels={name: GpuBinary(**each) for name, each in binaries.items()},
            bounds={extent: GridBound(x.sum, x.steps, capacities[extent]) for extent, x in rules.items()},
            scratch_bytes=scratch_bytes,
            starts_early=starts_early,
        )
        return Lowered(plan, self._placement.weights)
