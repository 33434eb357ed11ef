"""Loads an artifact's kernels and replays its launch plans, one native call each."""

import ctypes
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from specc.runtime.artifact import WEIGHTS_FILE
from specc.runtime.artifact.plan import CpuLaunch, CpuPlan, machine_name
from specc.runtime.errors import SpeccError
from specc.runtime.executors.machine import cpu_features
from specc.runtime.executors.mapped_file import MappedFile
from specc.runtime.executors.memory import Memory, allocate

_WORD, _ADDRESS = ctypes.c_int64, ctypes.c_void_p
_MOST_COPIED_BYTES = 512 << 20


class NativeExecutor:
    def __init__(self, folder: Path, plan: CpuPlan, memory: Memory, threads: int) -> None:
        _require_this_machine(folder, plan)
        self._library = _open_library(folder / plan.library)
        self._memory, self._weights = memory, _LoadedWeights(folder / WEIGHTS_FILE)
        self._threads, self._private_bytes = threads, plan.private_bytes
        self._scratch = allocate(threads * self._private_bytes + plan.shared_bytes)
        self._entries = {name: self._resolve(launches) for name, launches in plan.entries.items()}
        self._spans = {name: (table.ctypes.data, len(table)) for name, (table, _) in self._entries.items()}
        self._rows = memory.arena.ctypes.data + plan.counts.get("rows", 0)
        self._start()

    def run(self, schedule: Sequence[str], extent: object, rounds: int = 1) -> tuple[float, float]:
        return sum(self._replay(*self._spans[entry], rounds) for entry in schedule), 0.0

    def run_timed(self, entry: str) -> list[float | None]:
        """One launch at a time, and the seconds of each that is not skipped."""
        seconds: list[float | None] = []
        for launch in self._entries[entry][0][:, None]:
            is_due, started = ctypes.c_int32.from_address(int(launch[0, 2])).value, time.perf_counter()
            self._replay(launch.ctypes.data, 1)
            seconds.append(time.perf_counter() - started if is_due else None)
        return seconds

    def bandwidth(self) -> float:
        """Bytes a second, as these threads read the weights once and do nothing else."""
        words = np.array([self._weights.data.ctypes.data, len(self._weights.data), 1], np.int64)
        kernel = ctypes.cast(self._library.specc_stream, _ADDRESS).value
        launch = np.array([[kernel, words.ctypes.data, words[2:].ctypes.data, True]], np.int64)
        return len(self._weights.data) / self._replay(launch.ctypes.data, 1)

    def close(self) -> None:
        if self._entries and self._process == os.getpid():
            self._library.specc_stop(self._team)
        self._entries, self._spans = {}, {}
        self._weights.close()
        self._scratch = np.empty(0, np.uint8)

    def _replay(self, launches: int, count: int, rounds: int = 1) -> float:
        if self._process != os.getpid():
            self._start()  # threads do not survive a fork
        self._weights.require_unchanged()
        seconds = self._library.specc_replay(self._team, launches, count, rounds, self._rows)
        self._weights.require_unchanged()
        return seconds

    def _start(self) -> None:
        self._process = os.getpid()
        self._team = self._library.specc_start(self._threads, self._scratch.ctypes.data, self._private_bytes)
        if not self._team:
            raise SpeccError(f"cannot start {self._threads} threads; ask for fewer")

    def _resolve(self, launches: Sequence[CpuLaunch]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """An array of `struct launch`, and the operand words that it points into."""
        memory = self._memory
        arena = memory.arena.ctypes.data
        spaces = {
            "arena": (arena, 1),
            "weights": (self._weights.data.ctypes.data, 1),
            **memory.state_spaces(memory.pool.ctypes.data),
        }
        operands = (operand for launch in launches for operand in launch.operands)
        pairs = [
            (spaces[space][0] + offset * spaces[space][1], arena + count) for space, offset, count in operands
        ]
        words, first = np.array(pairs, np.int64), 0
        table = np.empty((len(launches), 4), np.int64)
        for i, launch in enumerate(launches):
            kernel = ctypes.cast(getattr(self._library, launch.kernel), _ADDRESS).value or 0
            table[i] = (
                kernel,
                words.ctypes.data + first * words.strides[0],
                arena + launch.gate,
                launch.drafting,
            )
            first += len(launch.operands)
        return table, words


def _require_this_machine(folder: Path, plan: CpuPlan) -> None:
    if plan.machine != machine_name():
        raise SpeccError(f"{folder} was compiled for {plan.machine}, not {machine_name()}; compile it here")
    if missing := sorted(set(plan.cpu_features) - cpu_features()):
        raise SpeccError(
            f"{folder} needs a CPU with {', '.join(missing)}, which this one lacks; "
            "compile it here, or with a lower --isa"
        )


def _open_library(path: Path) -> ctypes.CDLL:
    """Loads a private copy, since overwriting the file of a loaded library crashes the process."""
    code = path.read_bytes()
    # The loader takes a path that it has seen for the same library, so the path spells out the contents.
    detour = "".join("./" if bit == "1" else ".//" for bit in f"{xxhash.xxh3_64_intdigest(code):b}")
    try:
        with os.fdopen(os.memfd_create(path.name), "wb") as copy:
            copy.write(code)
            copy.flush()
            library = ctypes.CDLL(f"/proc/self/fd/{detour}{copy.fileno()}")
    except OSError as error:
        cause = re.sub(r"/proc/self/fd/[./]+\d+", path.name, str(error))
        raise SpeccError(f"cannot load the kernels: {cause}; compile the artifact on this machine") from error
    library.specc_start.argtypes, library.specc_start.restype = (_WORD, _ADDRESS, _WORD), _ADDRESS
    library.specc_replay.argtypes = _ADDRESS, _ADDRESS, _WORD, _WORD, _ADDRESS
    library.specc_replay.restype = ctypes.c_double
    library.specc_stop.argtypes, library.specc_stop.restype = (_ADDRESS,), None
    return library


class _LoadedWeights:
    """A small file is copied to huge pages, which read faster. A large one loads sooner if it is mapped."""

    def __init__(self, path: Path) -> None:
        self._mapped: MappedFile | None = None
        with path.open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) <= _MOST_COPIED_BYTES:
                self.data = allocate(size)[:size]
                file.readinto(self.data.data)
            else:
                self._mapped = MappedFile(file)
                self.data = self._mapped.data

    def require_unchanged(self) -> None:
        if self._mapped:
            self._mapped.require_unchanged()

    def close(self) -> None:
        if self._mapped:
            self._mapped.close()
        self.data, self._mapped = np.empty(0, np.uint8), None
