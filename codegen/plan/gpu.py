"""The launch plan that both GPU back ends emit, and that `runtime/executors/gpu` replays.

An argument is an offset into a space; the space of numbers starts at 0. A grid is sized from a bound on its
rows that the host knows before the round; the kernel reads the true count, and blocks beyond it do nothing. A
skippable launch does nothing at all while its gate has no rows, so the GPU may pass over it.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from torch.fx import Node

from specc.codegen.plan.calls import Call, Placement, row_bounds
from specc.codegen.plan.layout import round_up
from specc.codegen.plan.lowered import Lowered
from specc.ir.graph import results_of, type_of
from specc.ir.op import RowBound
from specc.ir.types import Type

_UNLIMITED = 1 << 30


@dataclass(frozen=True)
class Grid:
    """`min(ceil(rows * per_row / rows_per_block), most)` by `y` by `z` blocks."""

    y: int = 1
    z: int = 1
    rows_per_block: int = 1
    per_row: int = 1
    most: int = _UNLIMITED


@dataclass
class GpuKernel:
    """An argument is ("data", operand), ("count", operand) or ("scratch", name of a region)."""

    name: str
    grid: Grid = field(default_factory=Grid)
    arguments: list[tuple[str, Any]] = field(default_factory=list)
    scratch: dict[str, int] = field(default_factory=dict)  # bytes, zero when the artifact is loaded
    rows: tuple[int, int] = (1, _UNLIMITED)  # the bounds for which it is launched


Writer = Callable[[str, tuple[Hashable, ...]], Sequence[GpuKernel]]


class GpuPlan:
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
        gate = next((each for each in made if each not in ("pages", "sequences")), None) or call.gate
        self._entries.setdefault(entry, []).extend(
            (each, call, gate) for each in self._written[kind, call.shapes]
        )

    def finish(
        self, architecture: str, binaries: dict[str, dict[str, Any]], starts_early: bool = False
    ) -> Lowered:
        """`binaries` has each kernel's `file`, `threads`, `shared` bytes and number of `parameters`.

        With `starts_early`, each kernel itself waits for the one before, and so may be launched sooner.
        """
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
            name: [
                {
                    "kernel": kernel.name,
                    "arguments": [address(call, *each) for each in kernel.arguments],
                    "gate": gate,
                    "rows": kernel.rows,
                    "grid": asdict(kernel.grid),
                    "drafting": call.is_drafting,
                    "skippable": gate == call.gate and gate in made and made[gate].is_often_empty,
                }
                for kernel, call, gate in launches
            ]
            for name, launches in self._entries.items()
        }
        graphs = self._placement.layout.program.entries.values()
        types = (node.meta.get("type") for graph in graphs for node in graph.nodes)
        capacities = {
            each.extent: each.capacity for each in types if isinstance(each, Type) and each.capacity
        }
        rules = {extent: made.get(extent, RowBound({extent: 1})) for extent in capacities if extent}
        bounds = {
            extent: {"sum": rule.sum, "steps": rule.steps, "most": capacities[extent]}
            for extent, rule in rules.items()
        }
        gpu = {
            "architecture": architecture,
            "kernels": binaries,
            "starts_early": starts_early,
            "scratch_bytes": scratch_bytes,
            "bounds": bounds,
        }
        return Lowered(self._placement.describe() | gpu | {"entries": entries}, self._placement.weights)
