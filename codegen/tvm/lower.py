"""For the CPU: each call of a program becomes a launch, and each different call a kernel."""

from pathlib import Path
from typing import Any

from torch.fx import Node

import specc.codegen.tvm.kernels  # noqa: F401  (fills EMITTERS)
from specc.codegen.plan.calls import Placement
from specc.codegen.plan.composites import decompose
from specc.codegen.plan.lowered import Lowered
from specc.codegen.tvm.isa import Isa
from specc.codegen.tvm.kernel import EMITTERS
from specc.codegen.tvm.link import LIBRARY_FILE, link
from specc.codegen.tvm.objects import Object, kernel_object
from specc.codegen.weights.file import WeightFile
from specc.ir.program import Program
from specc.ir.types import ITEM_BYTES


def lower(program: Program, isa: Isa, folder: Path, weights: WeightFile) -> Lowered:
    program = decompose(program, kept=EMITTERS)
    placement, kernels = Placement(program, weights, tiled=ITEM_BYTES), dict[str, Object]()

    def launch(node: Node) -> dict[str, Any]:
        op: Any = node.target
        call = placement.call(node)
        kernel = kernel_object(op, call.shapes, isa, repr(call.shapes))
        kernels[kernel.name] = kernel
        return {
            "kernel": kernel.name,
            "gate": placement.layout.counts[call.gate],
            "operands": [[each.space, each.offset, each.count] for each in call.operands],
            "drafting": call.is_drafting,
        }

    entries = {name: list(map(launch, placement.steps(graph))) for name, graph in program.entries.items()}
    link(kernels.values(), folder / LIBRARY_FILE)
    plan = placement.describe() | {
        "library": LIBRARY_FILE,
        "cpu_features": list(isa.features),
        "private_bytes": max(each.private_bytes for each in kernels.values()),
        "shared_bytes": max(each.shared_bytes for each in kernels.values()),
        "entries": entries,
    }
    return Lowered(plan, placement.weights)
