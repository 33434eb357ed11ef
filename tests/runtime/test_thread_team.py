"""The team of `replay.c`, on kernels written in Python."""

import ctypes
import time
from itertools import groupby

import numpy as np
import pytest

pytest.importorskip("tvm")

from specc.codegen.tvm.link import link
from specc.runtime.executors.cpu import _open_library

Kernel = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))


def test_a_team_drops_a_thread_that_does_not_run_and_later_takes_it_back(tmp_path):
    calls, gates, scratch = [], np.array([1, 1, 0], np.int32), np.zeros(128, np.uint8)

    @Kernel
    def kernel(number, worker):
        thread, threads, _, shared = worker[:4]
        calls.append((number, thread, threads, shared - scratch.ctypes.data))
        time.sleep(0.01)  # off the CPU, as if a neighbour had it
        return 0

    link([], tmp_path / "team.so")
    library, address = _open_library(tmp_path / "team.so"), ctypes.cast(kernel, ctypes.c_void_p).value
    launches = np.array([[address, i, gates[i % 3 :].ctypes.data, 0] for i in range(30)], np.int64)
    team = library.specc_start(2, scratch.ctypes.data, 64)
    library.specc_replay(team, launches.ctypes.data, len(launches), 2, gates.ctypes.data)
    library.specc_stop(team)

    done = [(number, sorted(each)) for number, each in groupby(calls, lambda call: call[0])]
    assert [number for number, _ in done] == [i for i in range(30) if i % 3 < 2] * 2
    assert all(each == [(n, i, len(each), 64 * len(each)) for i in range(len(each))] for n, each in done)
    assert [size for size, _ in groupby(len(each) for _, each in done)][:3] == [2, 1, 2]


@pytest.mark.slow
def test_a_large_team_meets_and_takes_each_item_once(tmp_path):
    """More threads than one step of the barrier hears of. One in the second step is late."""
    link([], tmp_path / "team.so")
    library, events, gate = _open_library(tmp_path / "team.so"), [], np.ones(1, np.int32)

    @Kernel
    def kernel(number, worker):
        thread, threads = worker[:2]
        time.sleep(0.005 * (thread == threads - 1))
        events.append((number, 0, thread))
        library.specc_barrier(worker)
        library.specc_claim(worker, *(ctypes.c_int64(50 * (thread + i) // threads) for i in (0, 1)))
        while (item := library.specc_take(worker)) >= 0:
            events.append((number, 1, item))
        return 0

    address, scratch = ctypes.cast(kernel, ctypes.c_void_p).value, np.zeros(64, np.uint8)
    launches = np.array([[address, i, gate.ctypes.data, 0] for i in range(12)], np.int64)
    team = library.specc_start(19, scratch.ctypes.data, 0)
    library.specc_replay(team, launches.ctypes.data, len(launches), 1, gate.ctypes.data)
    library.specc_stop(team)

    phases = [(key, sorted(x[2] for x in each)) for key, each in groupby(events, lambda event: event[:2])]
    assert [key for key, _ in phases] == [(number, phase) for number in range(12) for phase in (0, 1)]
    assert phases[0][1] == list(range(19))
    assert all(items == list(range(50)) for _, items in phases[1::2])
