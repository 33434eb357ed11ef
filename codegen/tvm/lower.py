"""For the CPU: each call of a program becomes a launch, and each different call a kernel."""

from pathlib import Path
from typing import Any

from torch.fx import Node

import specc.codegen.tvm.kernels  # noqa: F401  (fills EMITTERS)
from specc.codegen.plan.calls import Call, Placement
from specc.codegen.plan.composites import decompose
from specc.codegen.plan.lowered import Lowered
from specc.codegen.tvm.isa import Isa
from specc.codegen.tvm.kernel import EMITTERS
from specc.codegen.tvm.link import LIBRARY_FILE, link
from specc.codegen.tvm.objects import kernel_objects
from specc.codegen.weights.file import WeightFile
from specc.ir.program import Program
from specc.ir.types import ITEM_BYTES
from specc.runtime.artifact.plan import CpuLaunch, CpuPlan, machine_name


def lower(program: Program, isa: Isa, folder: Path, weights: WeightFile) -> Lowered:
    program = decompose(program, kept=EMITTERS)
    placement = Placement(program, weights, tiled=lambda dtype: dtype in ITEM_BYTES)
    steps = {name: placement.steps(graph) for name, graph in program.entries.items()}
    calls: dict[Any, Call] = {node: placement.call(node) for nodes in steps.values() for node in nodes}
    objects = kernel_objects([(node.target, call.shapes) for node, call in calls.items()], isa)
    kernels = dict(zip(calls, objects, strict=True))

    def launch(node: Node) -> CpuLaunch:
        call = calls[node]
        operands = tuple((each.space, each.offset, each.count) for each in call.operands)
        return CpuLaunch(kernels[node].name, placement.layout.counts[call.gate], operands, call.is_drafting)

    entries = {name: tuple(map(launch, nodes)) for name, nodes in steps.items()}
    link(kernels.values(), folder / LIBRARY_FILE)
    plan = CpuPlan(
        **vars(placement.describe()),
        entries=entries,
        library=LIBRARY_FILE,
        machine=f"Linux {isa.architecture}" if isa.is_foreign else machine_name(),
        cpu_features=tuple(isa.features),
        private_bytes=max(each.private_bytes for each in kernels.values()),
        shared_bytes=max(each.shared_bytes for each in kernels.values()),
    )
    return Lowered(plan, placement.weights)
