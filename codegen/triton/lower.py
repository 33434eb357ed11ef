"""Each different call becomes Triton source, and each call a launch."""

from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import Any

import specc.codegen.triton.writers  # noqa: F401  (fills WRITERS)
from specc.codegen.calls import Placement, bind
from specc.codegen.composites import split_composites
from specc.codegen.gpu_plan import GpuKernel, GpuPlan
from specc.codegen.lowered import Lowered
from specc.codegen.triton.assemble import SOURCE_FILE, assemble
from specc.codegen.triton.fusions import head_into_pick, rope_into_cache
from specc.codegen.triton.source import HEADER, WRITERS, Source
from specc.codegen.weight_file import WeightFile
from specc.ir.program import Program


def lower(program: Program, architecture: str, folder: Path, weights: WeightFile) -> Lowered:
    program, heads = split_composites(program)
    placement = Placement(program, weights, in_panels=False)
    plan, sources = GpuPlan(placement), list[Source]()
    starts_early, picks = architecture == "sm_90", head_into_pick(heads)

    def write(kind: str, name: str, shapes: tuple[Hashable, ...]) -> list[GpuKernel]:
        written = [Source(GpuKernel(f"{name}_{i}"), starts_early) for i in range(len(WRITERS[kind]))]
        for source, writer in zip(written, WRITERS[kind], strict=True):
            writer(source, *bind(shapes, source.operand))
        sources.extend(written)
        return [source.kernel for source in written]

    for entry, graph in program.entries.items():
        fusions = picks | rope_into_cache(graph)
        for step in placement.steps(graph):
            if launched := fusions.get(step, (step, step.args)):
                node: Any = launched[0]
                kind = node.target.__name__
                plan.add(entry, node, kind, placement.call(*launched), partial(write, kind))

    (folder / SOURCE_FILE).write_text("\n\n".join([HEADER, *(each.text() + "\n" for each in sources)]))
    requests = {
        each.kernel.name: {"signature": each.signature, "options": each.options()} for each in sources
    }
    return plan.finish(architecture, assemble(folder, requests, architecture), starts_early)
