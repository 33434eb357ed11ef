"""Runs kernels for ARM under QEMU, in place of the native executor. It says nothing of their speed."""

import mmap
import os
import shutil
import subprocess
import tempfile
import weakref
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from specc.codegen.tvm.isa import ISAS
from specc.runtime.artifact import WEIGHTS_FILE
from specc.runtime.executors.machine import cpu_features
from specc.runtime.executors.memory import OVERREAD

COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
# The oldest that QEMU has for each, so that a newer instruction is an error.
_CORES = {"neon": "cortex-a72", "neon_dot": "neoverse-n1"}
_NEWEST_CORE = "max,sve=off,sme=off,pauth=off"
_ARENA, _POOL, _WEIGHTS = range(3)


@contextmanager
def running(name):
    """Inside, kernels for that instruction set can be compiled and run. Otherwise the test is skipped."""
    isa = ISAS[name]
    if cpu_features().issuperset(isa.features):
        yield
        return
    if not (isa.has_neon and os.environ.get("SPECC_TEST_ARM") == "1"):
        pytest.skip(f"this CPU lacks {name}")
    if not (shutil.which(COMPILER) and shutil.which(QEMU)):
        pytest.skip(f"needs {COMPILER} and {QEMU}")

    def executor(*arguments):
        return EmulatedExecutor(_CORES.get(name, _NEWEST_CORE), *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", COMPILER)
        patch.setattr("specc.compiler.backends.cpu_features", lambda: frozenset(isa.features))
        patch.setattr("specc.runtime.executors.memory.allocate", _allocate)
        patch.setattr("specc.runtime.loading.NativeExecutor", executor)
        patch.setattr("graphs.NativeExecutor", executor)
        yield


class _SharedRegion(mmap.mmap):
    descriptor: int


def _allocate(size):
    os.ftruncate(descriptor := os.memfd_create("shared"), size + OVERREAD)
    region = _SharedRegion(descriptor, 0)
    region.descriptor = descriptor
    weakref.finalize(region, os.close, descriptor)
    return np.frombuffer(region, np.uint8)


@cache
def _guest_folder():
    folder, source = tempfile.TemporaryDirectory(prefix="specc-"), Path(__file__).with_name("guest.c")
    subprocess.run([COMPILER, source, "-o", Path(folder.name, "guest")], check=True)
    return folder


class EmulatedExecutor:
    def __init__(self, core, folder, plan, memory, threads):
        shared = [each.base.obj.descriptor for each in (memory.arena, memory.pool)]
        command = [QEMU, "-cpu", core, "-L", "/usr/aarch64-linux-gnu", Path(_guest_folder().name, "guest")]
        command += [folder / plan.library, threads, plan.private_bytes, plan.shared_bytes]
        command += [*(f"/proc/self/fd/{each}" for each in shared), folder / WEIGHTS_FILE]
        self._guest = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, pass_fds=shared
        )
        spaces = {name: (_POOL, *each) for name, each in memory.state_spaces(0).items()}
        spaces |= {"arena": (_ARENA, 0, 1), "weights": (_WEIGHTS, 0, 1)}
        self._spans, total, words = {}, 0, []
        for name, launches in plan.entries.items():
            self._spans[name] = total, len(launches)
            total += len(launches)
            for launch in launches:
                words += launch.kernel, launch.gate, int(launch.drafting), len(launch.operands)
                for space, offset, count in launch.operands:
                    file, start, units = spaces[space]
                    words += file, start + offset * units, _ARENA, count
        self._ask(plan.counts.get("rows", 0), total, *words)

    def run(self, schedule, extent, rounds=1):
        return sum(self._ask(*self._spans[entry], rounds) for entry in schedule), 0.0

    def close(self):
        if self._guest.returncode is None:
            self._guest.communicate()

    def _ask(self, *words):
        print(*words, file=self._guest.stdin, flush=True)
        answer = self._guest.stdout.readline()
        assert answer, f"the emulated process ended with status {self._guest.wait()}"
        return float(answer)
