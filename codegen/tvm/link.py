"""Compiles the kernels with TVM, and links them with the replay loop into one shared library."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import tvm

from specc.codegen.tvm.kernel import Library
from specc.ir.errors import CompileError

LIBRARY_FILE = "kernels.so"
_REPLAY = Path(__file__).with_name("replay.c")
_WAY_OUT = "install one (such as build-essential) or name it in CC"


def c_compiler() -> list[str]:
    if command := shlex.split(os.environ.get("CC", "")):
        if not shutil.which(command[0]):
            raise CompileError(f"the C compiler {command[0]}, which CC names, was not found; {_WAY_OUT}")
        return command
    if found := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None):
        return [found]
    raise CompileError(f"no C compiler was found to link the kernels; {_WAY_OUT}")


def build(library: Library) -> Any:
    """Straight to LLVM: the kernels are already scheduled, and TVM's simplifier inlines every binding."""
    target = tvm.target.Target(library.isa.target())
    functions = {name: each.finish().with_attr("target", target) for name, each in library.functions.items()}
    return tvm.get_global_func("target.build.llvm")(tvm.IRModule(functions), target)


def link(library: Library, output: Path) -> None:
    compiler = c_compiler()
    with tempfile.TemporaryDirectory(prefix="specc-") as scratch:
        kernels = str(Path(scratch) / "kernels.o")
        build(library).write_to_file(kernels)
        options = ["-shared", "-fPIC", "-O2", "-std=gnu11", "-pthread", "-Wl,-Bsymbolic"]
        command = [*compiler, *options, str(_REPLAY), kernels, "-lm", "-o", str(output)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        except OSError as error:
            raise CompileError(
                f"the C compiler {compiler[0]} cannot run: {error.strerror}; {_WAY_OUT}"
            ) from error
    if done.returncode or not output.exists():
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])[:200]
        raise CompileError(f"the C compiler {compiler[0]} failed: {cause}; {_WAY_OUT}")
