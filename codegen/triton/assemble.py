"""Compiles Triton source to cubins, with no GPU and no CUDA toolkit.

It runs in worker processes: they share the work, and `TRITON_INTERPRET` would stop Triton from compiling.
"""

import ast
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

from specc import cache
from specc.ir.errors import CompileError

SOURCE_FILE = "kernels.triton"
_MOST_WORKERS = 16
_REGISTERS, _MOST_REGISTERS = 1 << 16, 255  # of a block, and of a thread
_SETTINGS = ("TRITON_", "PTXAS_", "DISABLE_LLVM_OPT", "DISABLE_PTXAS_OPT", "LLVM_")  # that shape a cubin


def assemble(folder: Path, requests: dict[str, Any], architecture: str) -> dict[str, dict[str, Any]]:
    """Writes a cubin for each request, and returns what a launch needs to know of each."""
    keys, binaries = _cache_keys(folder, requests, architecture), dict[str, dict[str, Any]]()
    for name, key in keys.items():
        if stored := cache.read("kernels", key):
            description, _, cubin = stored.partition(b"\n")
            binaries[name] = json.loads(description)
            (folder / binaries[name]["file"]).write_bytes(cubin)
    if missing := {name: request for name, request in requests.items() if name not in binaries}:
        binaries |= _compile_in_workers(folder, missing, architecture)
    for name in missing:
        parts = json.dumps(binaries[name]).encode(), (folder / binaries[name]["file"]).read_bytes()
        cache.write("kernels", keys[name], f"{name} ({architecture})", b"\n".join(parts))
    return {name: binaries[name] for name in requests}


def _cache_keys(folder: Path, requests: dict[str, Any], architecture: str) -> dict[str, str]:
    statements = ast.parse((folder / SOURCE_FILE).read_text()).body
    texts = [(getattr(each, "name", None), ast.unparse(each)) for each in statements]
    own, shared = dict(texts), [text for name, text in texts if name not in requests]
    settings = sorted(each for each in _environment().items() if each[0].startswith(_SETTINGS))
    common = cache.key_of(cache.generator_key("triton"), architecture, settings, shared)
    return {name: cache.key_of(common, own[name], request) for name, request in requests.items()}


def _environment() -> dict[str, str]:
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    # Line information would put this machine's paths in the artifact.
    return environment | {
        "TRITON_DISABLE_LINE_INFO": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }


def _compile_in_workers(folder: Path, requests: dict[str, Any], architecture: str) -> dict[str, Any]:
    workers = min(os.cpu_count() or 1, _MOST_WORKERS, len(requests))

    def work(number: int) -> dict[str, dict[str, Any]]:
        share = json.dumps(dict(list(requests.items())[number::workers]))
        command = [sys.executable, "-P", "-m", __name__, str(folder), architecture]
        done = subprocess.run(
            command, input=share, capture_output=True, text=True, env=_environment(), check=False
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
    source, cubin = ASTSource(getattr(module, name), signature, {}, aligned), folder / f"{name}.cubin"
    options = request["options"]

    def assembled(registers: int | None) -> Any:
        kernel = triton.compile(source, target=target, options=options | {"maxnreg": registers})
        cubin.write_bytes(kernel.asm["cubin"])
        return kernel

    compiled = assembled(options["maxnreg"])
    # The assembler spills a few words to fit one more block, unless it is told how many registers it has.
    most = min(_REGISTERS // (32 * options["num_warps"]), _MOST_REGISTERS)
    if options["maxnreg"] != most and spills(cubin):
        compiled = assembled(most)
    if compiled.metadata.global_scratch_size:
        raise RuntimeError(f"{name} asks for scratch that the launcher does not give")
    declaration = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)
    assert declaration
    return {
        "file": cubin.name,
        "threads": 32 * compiled.metadata.num_warps,
        "shared": compiled.metadata.shared,
        "cuda": 1000 * int(re.findall(r"release (\d+)", get_ptxas_version(target.arch))[0]),
        "parameters": declaration[1].count(".param"),  # Triton adds some of its own, which stay null
    }


def spills(cubin: Path) -> bool:
    """A stack alone may be only a call's. Disassembling takes longer, so it comes second."""
    import triton

    def shows(tool: str, option: str, pattern: str) -> bool:
        output = subprocess.run([tool, option, cubin], capture_output=True, text=True, check=True).stdout
        return re.search(pattern, output) is not None

    tools = triton.knobs.nvidia
    has_stack = shows(tools.cuobjdump.path, "-res-usage", "STACK:[1-9]")
    return has_stack and shows(tools.nvdisasm.path, "-c", r"\bSTL\b")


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
