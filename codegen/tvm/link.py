"""Links the kernels with the replay loop into one shared library."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from specc.codegen.tvm.isa import Isa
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


def require_compiler_for(isa: Isa) -> None:
    compiler = c_compiler()
    if isa.is_foreign and not _run([*compiler, "-dumpmachine"]).stdout.startswith(isa.architecture):
        raise CompileError(
            f"{isa.name} is for {isa.architecture}, and the C compiler {compiler[0]} is not; compile on such "
            f"a machine, or name a cross compiler in CC (such as {isa.architecture}-linux-gnu-gcc)"
        )


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise CompileError(f"the C compiler {command[0]} cannot run: {error.strerror}; {_WAY_OUT}") from error


def link(kernels: Iterable[Object], output: Path) -> None:
    compiler = c_compiler()
    codes = {each.name: each.code for kernel in kernels for each in kernel.with_callees()}
    with tempfile.TemporaryDirectory(prefix="specc-") as scratch:
        files = [Path(scratch) / f"{name}.o" for name in codes]
        for file, code in zip(files, codes.values(), strict=True):
            file.write_bytes(code)
        options = ["-shared", "-fPIC", "-O2", "-std=gnu11", "-pthread", "-Wl,-Bsymbolic"]
        done = _run([*compiler, *options, str(_REPLAY), *map(str, files), "-lm", "-o", str(output)])
    if done.returncode or not output.exists():
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])[:200]
        raise CompileError(f"the C compiler {compiler[0]} failed: {cause}; {_WAY_OUT}")
