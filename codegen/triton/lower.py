"""Each different call becomes Triton source, and each call a launch."""

from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import Any

import specc.codegen.triton.writers  # noqa: F401  (fills WRITERS)
from specc.codegen.plan.calls import Placement, bind
from specc.codegen.plan.composites import decompose
from specc.codegen.plan.gpu import GpuKernel, GpuPlanBuilder
from specc.codegen.plan.lowered import Lowered
from specc.codegen.triton.assemble import SOURCE_FILE, assemble
from specc.codegen.triton.fusions import fuse
from specc.codegen.triton.source import HEADER, WRITERS, KernelSource, starts_early
from specc.codegen.triton.tiles import CONSERVATIVE, Tuning
from specc.codegen.weights.file import WeightFile
from specc.ir.program import Program
from specc.ir.schemes import is_quantized


def lower(
    program: Program, architecture: str, folder: Path, weights: WeightFile, tuning: Tuning = CONSERVATIVE
) -> Lowered:
    program = decompose(program)
    fuse(program, architecture, tuning)
    placement = Placement(program, weights, tiled=is_quantized)
    plan, sources = GpuPlanBuilder(placement), list[KernelSource]()

    def write(kind: str, name: str, shapes: tuple[Hashable, ...]) -> list[GpuKernel]:
        first = len(sources)
        for number, writer in enumerate(WRITERS[kind]):
            source = KernelSource(GpuKernel(f"{name}_{number}"), architecture, tuning)
            writer(source, *bind(shapes, source.operand))
            sources.extend([source] * (not source.is_empty))
        return [source.kernel for source in sources[first:]]

    for entry, graph in program.entries.items():
        for step in placement.steps(graph):
            op: Any = step.target
            plan.add(entry, step, op.__name__, placement.call(step), partial(write, op.__name__))

    (folder / SOURCE_FILE).write_text("\n\n".join([HEADER, *(each.text() + "\n" for each in sources)]))
    requests = {each.kernel.name: each.request() for each in sources}
    return plan.finish(architecture, assemble(folder, requests, architecture), starts_early(architecture))
