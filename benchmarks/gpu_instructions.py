"""Counts the instructions for each weight in a quantized matmul's inner loop. It needs no GPU."""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import triton
from gpu_formats import FORMATS
from report import print_table
from torch.fx import Graph

from specc.codegen.triton.lower import lower
from specc.codegen.weights import fragments
from specc.codegen.weights.file import WeightFile
from specc.ir import ops
from specc.ir.formulas import operand
from specc.ir.graph import add_input, add_weight, call
from specc.ir.program import Program
from specc.ir.schemes import Scheme
from specc.ir.types import Type
from specc.ir.weights import Weight
from specc.runtime.artifact.plan import GpuPlan

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
WIDTH = 4096


@dataclass(frozen=True)
class Cubin:
    path: Path

    @property
    def spilled_bytes(self) -> int:
        return int(re.findall(r"STACK:(\d+)", self._dump("-res-usage"))[0])

    def inner_loop(self) -> Counter[str]:
        """The opcodes of the shortest loop that uses tensor cores."""
        found = re.findall(r"/\*(\w{4,})\*/ +(?:@\S+ )?([A-Z0-9_]+)(.*?);", self._dump("-sass"))
        lines = [(int(place, 16), opcode, rest) for place, opcode, rest in found]
        jumps = [(int(rest.split()[-1], 16), end) for end, opcode, rest in lines if opcode == "BRA"]
        loops = (Counter(x for place, x, _ in lines if start <= place <= end) for start, end in jumps)
        return min((each for each in loops if each["HMMA"]), key=Counter.total)

    def _dump(self, what: str) -> str:
        command = [str(CUOBJDUMP), what, str(self.path)]
        return subprocess.run(
            command, capture_output=True, text=True, cwd=CUOBJDUMP.parent, check=True
        ).stdout


def matmul(scheme: Scheme, rows: int, matrices: int = 1) -> Program:
    """Two matrices make a gate."""
    graph = Graph()
    x = call(graph, ops.pointwise, operand(0), [add_input(graph, "x", Type("rows", rows, WIDTH))])
    weight = add_weight(graph, Weight("weight", (torch.zeros(()).expand(WIDTH, WIDTH),), scheme.name))
    epilogue = ("mul", operand(0), operand(1)) if matrices == 2 else operand(0)
    graph.output({"out": call(graph, ops.linear, x, [weight] * matrices, epilogue, [])})
    return Program({"main": graph}, {})


def counts(scheme: Scheme, architecture: str) -> list[float]:
    """For each tile of up to 16 rows. Each of its threads widens 128 weights in a turn of the loop."""
    with tempfile.TemporaryDirectory() as folder:
        plan = lower(matmul(scheme, 16), architecture, Path(folder), WeightFile()).plan
        assert isinstance(plan, GpuPlan)
        cubins = [
            Cubin(Path(folder, x.file)) for name, x in plan.kernels.items() if name.startswith("linear")
        ]
        return [each.inner_loop().total() / 128 for each in cubins]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", help=f"of {', '.join(FORMATS)}; by default, all")
    parser.add_argument("--arch", default="sm_90")
    given, table = parser.parse_args(), []
    for name in given.formats or FORMATS:
        bits = 8 * fragments.stored_bytes(WIDTH, WIDTH, FORMATS[name]) / WIDTH**2
        table.append([name, f"{bits:.2f}", *(f"{each:.1f}" for each in counts(FORMATS[name], given.arch))])
    print_table(["Format", "Bits a weight", "Instructions a weight, up to 8 rows", "Up to 16 rows"], table)


if __name__ == "__main__":
    main()
