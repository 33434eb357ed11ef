"""For the CPU: each call of a program becomes a launch, and each different call a kernel."""

from collections.abc import Hashable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch.fx import Node

import specc.codegen.tvm.kernels  # noqa: F401  (fills EMITTERS)
from specc.codegen.calls import Placement, bind
from specc.codegen.lowered import Lowered
from specc.codegen.tvm.builder import equal
from specc.codegen.tvm.isa import Isa
from specc.codegen.tvm.kernel import EMITTERS, Kernel, Library
from specc.codegen.tvm.link import LIBRARY_FILE, link
from specc.codegen.weight_file import WeightFile
from specc.ir.program import Program


def lower(program: Program, isa: Isa, folder: Path, weights: WeightFile) -> Lowered:
    placement, library = Placement(program, weights, in_panels=True), Library(isa)
    names: dict[Hashable, str] = {}

    def launch(node: Node) -> dict[str, Any]:
        op: Any = node.target
        call = placement.call(node)
        if (op, call.shapes) not in names:
            name = names[op, call.shapes] = f"{op.__name__}_{len(names)}"
            kernel = library.functions[name] = Kernel(name, library)
            operands = bind(call.shapes, kernel.operand)
            with kernel.when(equal(kernel.thread, 0)) if EMITTERS[op].is_serial else nullcontext():
                EMITTERS[op].write(kernel, *operands)
        return {
            "kernel": names[op, call.shapes],
            "gate": placement.layout.counts[call.gate],
            "operands": [[each.space, each.offset, each.count] for each in call.operands],
            "drafting": call.is_drafting,
        }

    entries = {name: list(map(launch, placement.steps(graph))) for name, graph in program.entries.items()}
    link(library, folder / LIBRARY_FILE)
    plan = placement.describe() | {
        "library": LIBRARY_FILE,
        "cpu_features": list(isa.features),
        "private_bytes": library.private_bytes,
        "shared_bytes": library.shared_bytes,
        "entries": entries,
    }
    return Lowered(plan, placement.weights)
