"""Each different call becomes a CUDA kernel from TVM, and nvcc makes one cubin of them all."""

import os
import shutil
import subprocess
from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import Any

import tvm

import specc.codegen.tvm.kernels  # noqa: F401  (fills EMITTERS)
from specc import cache
from specc.codegen.plan.calls import Placement, bind
from specc.codegen.plan.composites import decompose
from specc.codegen.plan.gpu import GpuKernel, GpuPlanBuilder
from specc.codegen.plan.lowered import Lowered
from specc.codegen.tvm.builder import lanes_as_threads
from specc.codegen.tvm.cuda.kernel import THREADS, CudaKernel
from specc.codegen.tvm.cuda.kernels import SCHEDULES
from specc.codegen.tvm.kernel import EMITTERS
from specc.codegen.weights.file import WeightFile
from specc.ir.errors import CompileError
from specc.ir.op import Op
from specc.ir.program import Program

SOURCE_FILE, CUBIN_FILE = "kernels.cu", "kernels.cubin"
_WAY_OUT = "install the CUDA toolkit, or use --backend triton, which needs none"


def nvcc() -> str:
    if found := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"):
        return found
    raise CompileError(f"TVM's CUDA kernels need nvcc, which was not found; {_WAY_OUT}")


def lower(program: Program, architecture: str, folder: Path, weights: WeightFile) -> Lowered:
    program.refuse_recurrent_state("TVM's CUDA back end", "use --backend triton")
    program = decompose(program)  # a pick needs every block of its head to have ended, and so its own launch
    placement = Placement(program, weights)
    plan, functions, binaries = GpuPlanBuilder(placement), {}, {}
    target = tvm.target.Target({"kind": "cuda", "arch": architecture})

    def write(op: Op, name: str, shapes: tuple[Hashable, ...]) -> list[GpuKernel]:
        kernel = CudaKernel(name, EMITTERS[op].is_serial)
        with lanes_as_threads(kernel.block):
            SCHEDULES.get(op, EMITTERS[op].write)(kernel, *bind(shapes, kernel.operand))
        functions[name] = kernel.device_function(target)
        parameters = len(kernel.parameters)
        binaries[name] = {
            "file": CUBIN_FILE,
            "threads": kernel.block.size,
            "shared": 0,
            "parameters": parameters,
        }
        return [kernel.launch]

    for entry, graph in program.entries.items():
        for node in placement.steps(graph):
            op: Any = node.target
            plan.add(entry, node, op.__name__, placement.call(node), partial(write, op))

    source = tvm.get_global_func("target.build.cuda")(tvm.IRModule(functions), target).inspect_source()
    definitions = f"#define SPECC_THREADS {THREADS}\n#define SPECC_BLOCKS() ((int)gridDim.x)\n"
    (folder / SOURCE_FILE).write_text(
        definitions + Path(__file__).with_name("prelude.cuh").read_text() + source
    )
    assemble(folder, architecture)
    return plan.finish(architecture, binaries)


def assemble(folder: Path, architecture: str) -> None:
    command = [
        nvcc(),
        "--cubin",
        f"--gpu-architecture={architecture}",
        "--fmad=false",
        SOURCE_FILE,
        "-o",
        CUBIN_FILE,
    ]
    settings = {name: value for name, value in sorted(os.environ.items()) if name.startswith("NVCC_")}
    source = (folder / SOURCE_FILE).read_text()
    key = cache.key_of(source, command, settings, _output([nvcc(), "--version"], folder))
    if cubin := cache.read("kernels", key):
        (folder / CUBIN_FILE).write_bytes(cubin)
    else:
        _output(command, folder)
        cache.write("kernels", key, f"TVM's kernels ({architecture})", (folder / CUBIN_FILE).read_bytes())


def _output(command: list[str], folder: Path) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        raise CompileError(
            f"nvcc failed: {next((each for each in lines if 'error' in each), lines[0])[:200]}; {_WAY_OUT}"
        )
    return done.stdout
