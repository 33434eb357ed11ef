"""Links the kernels with the replay loop into one shared library."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from specc.codegen.tvm.objects import Object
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


def link(kernels: Iterable[Object], output: Path) -> None:
    compiler = c_compiler()
    codes = {each.name: each.code for kernel in kernels for each in kernel.with_callees()}
    with tempfile.TemporaryDirectory(prefix="specc-") as scratch:
        files = [Path(scratch) / f"{name}.o" for name in codes]
        for file, code in zip(files, codes.values(), strict=True):
            file.write_bytes(code)
        options = ["-shared", "-fPIC", "-O2", "-std=gnu11", "-pthread", "-Wl,-Bsymbolic"]
        command = [*compiler, *options, str(_REPLAY), *map(str, files), "-lm", "-o", str(output)]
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
