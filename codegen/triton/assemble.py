"""Compiles Triton source to cubins, with no GPU and no CUDA toolkit.

It runs in worker processes: they share the work, and `TRITON_INTERPRET` would stop Triton from compiling.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from specc.ir.errors import CompileError

SOURCE_FILE = "kernels.triton"
_MOST_WORKERS = 16


def assemble(folder: Path, requests: dict[str, Any], architecture: str) -> dict[str, dict[str, Any]]:
    """Writes a cubin for each request, and returns what a launch needs to know of each."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    # Line information would put this machine's paths in the artifact.
    environment |= {"TRITON_DISABLE_LINE_INFO": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    workers = min(os.cpu_count() or 1, _MOST_WORKERS, len(requests))

    def work(number: int) -> dict[str, dict[str, Any]]:
        share = json.dumps(dict(list(requests.items())[number::workers]))
        command = [sys.executable, "-P", "-m", __name__, str(folder), architecture]
        done = subprocess.run(
            command, input=share, capture_output=True, text=True, env=environment, check=False
        )
        if done.returncode:
            cause = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1][:200]
            error = CompileError(
                f"Triton cannot compile a kernel: {cause}; try --backend tvm, and please report it"
            )
            error.add_note(done.stderr)
            raise error
        return json.loads(done.stdout.splitlines()[-1])

    with ThreadPoolExecutor(workers) as pool:
        return {name: entry for share in pool.map(work, range(workers)) for name, entry in share.items()}


def load_source(folder: Path) -> ModuleType:
    loader = SourceFileLoader("specc_kernels", str(folder / SOURCE_FILE))
    module = ModuleType(loader.name)
    module.__file__ = loader.path
    exec(loader.source_to_code(loader.get_data(loader.path), loader.path), vars(module))
    return module


def _compile(
    module: ModuleType, name: str, request: dict[str, Any], folder: Path, architecture: str
) -> dict[str, Any]:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import get_ptxas_version
    from triton.compiler import ASTSource

    signature = request["signature"]
    os.environ["DISABLE_MMA_V3"] = str(int(not request["wgmma"]))
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if "*" in kind}
    target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    compiled = triton.compile(
        ASTSource(getattr(module, name), signature, {}, aligned), target=target, options=request["options"]
    )
    if compiled.metadata.global_scratch_size:
        raise RuntimeError(f"{name} asks for scratch that the launcher does not give")
    (folder / f"{name}.cubin").write_bytes(compiled.asm["cubin"])
    declaration = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)
    assert declaration
    return {
        "file": f"{name}.cubin",
        "threads": 32 * compiled.metadata.num_warps,
        "shared": compiled.metadata.shared,
        "cuda": 1000 * int(re.findall(r"release (\d+)", get_ptxas_version(target.arch))[0]),
        "parameters": declaration[1].count(".param"),  # Triton adds some of its own, which stay null
    }


def _choose_tools(architecture: str) -> None:
    import triton

    # Blackwell's own instruction is not known to give the bits of `mma`.
    os.environ["DISABLE_MMA_V5"] = "1"
    # Triton's second assembler is CUDA 13's, whose cubins a driver for CUDA 12 refuses.
    if architecture == "sm_90":
        os.environ.setdefault("TRITON_PTXAS_BLACKWELL_PATH", triton.knobs.nvidia.ptxas.path)


if __name__ == "__main__":
    _folder, _architecture = Path(sys.argv[1]), sys.argv[2]
    _choose_tools(_architecture)
    _module = load_source(_folder)
    _share = json.load(sys.stdin).items()
    print(
        json.dumps(
            {name: _compile(_module, name, request, _folder, _architecture) for name, request in _share}
        )
    )
