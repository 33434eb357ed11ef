"""From a checked artifact to an engine, on the back end that it was compiled for."""

import pkgutil
import platform
from pathlib import Path

import xxhash

from specc.runtime.artifact import PLAN_FILE, Artifact
from specc.runtime.artifact.plan import AnyPlan, CpuPlan, GpuPlan, TorchPlan
from specc.runtime.engine.draft_table import load_table
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.overlapped import OverlappedEngine
from specc.runtime.engine.rounds import Rounds
from specc.runtime.errors import SpeccError
from specc.runtime.executors.cpu import NativeExecutor
from specc.runtime.executors.gpu.executor import GpuExecutor
from specc.runtime.executors.machine import cpu_name, usable_cores
from specc.runtime.executors.memory import Memory, bytes_beside_pages
from specc.runtime.options import real_number, whole_number
from specc.runtime.speculation.profiler import Profiler

_IDLE_BYTES = 1 << 30  # of cached prefixes, unless the user gives the cache's size


def open_engine(
    artifact: Artifact,
    threads: int | None = None,
    cache_gb: float | None = None,
    prefix_cache: bool = False,
    gpu: int | None = None,
) -> Engine:
    """`gpu` is a number among those that this process sees. The default is the first."""
    plan = artifact.plan
    room = None if cache_gb is None else int(real_number("cache_gb", cache_gb, 0, 1e5) * 1e9)
    pages = None if room is None else _pages_within(plan, room)
    rounds = open_rounds(artifact.path, plan, threads, pages, checked_gpu(artifact, gpu), room)
    try:
        load_table(artifact, rounds)
    except BaseException:
        rounds.close()
        raise
    idle = (pages or max(_IDLE_BYTES // plan.page_bytes, 1)) * prefix_cache
    return (OverlappedEngine if rounds.can_overlap else Engine)(
        rounds, profiler(artifact, threads, rounds), idle
    )


def checked_gpu(artifact: Artifact, gpu: int | None) -> int:
    if gpu is not None and not isinstance(artifact.plan, GpuPlan):
        raise SpeccError(f"{artifact.path} runs on a CPU; choose no GPU, or compile it with --device cuda")
    return 0 if gpu is None else whole_number("gpu", gpu, 0)


def profiler(artifact: Artifact, threads: int | None, rounds: Rounds) -> Profiler | None:
    """The reference back end is too slow to be worth timing."""
    if isinstance(artifact.plan, TorchPlan):
        return None
    executor, plan = rounds.executor, (artifact.path / PLAN_FILE).read_bytes()
    device = executor.device.name if isinstance(executor, GpuExecutor) else threads or usable_cores()
    key = xxhash.xxh3_128_hexdigest(plan + f"{platform.node()} {cpu_name()} {device}".encode())
    return Profiler(key, artifact.metadata.target.vocabulary)


def _pages_within(plan: AnyPlan, room: int) -> int:
    least, taken = -(-(plan.max_drafts + 3) // plan.page_size), bytes_beside_pages(plan, room)
    if (pages := (room - taken) // plan.page_bytes) < least:
        raise SpeccError(
            f"cache_gb is too small for a request; give over {(taken + least * plan.page_bytes) / 1e9:.3g}"
        )
    return pages


def open_rounds(
    folder: Path,
    plan: AnyPlan,
    threads: int | None = None,
    pages: int | None = None,
    gpu: int = 0,
    room: int | None = None,
) -> Rounds:
    if isinstance(plan, GpuPlan):
        executor = GpuExecutor(folder, plan, pages, gpu, room)
        return Rounds(plan, executor.memory, executor)
    memory = Memory(plan, pages, room=room)
    if isinstance(plan, CpuPlan):
        return Rounds(plan, memory, NativeExecutor(folder, plan, memory, threads or usable_cores()))
    try:
        reference = pkgutil.resolve_name("specc.codegen.torch.executor")  # the one back end that needs torch
    except ImportError as error:
        raise SpeccError(
            f"{folder} is for the torch back end; install torch or compile it for tvm"
        ) from error
    return Rounds(plan, memory, reference.TorchExecutor(plan, memory, reference.map_weights(folder, plan)))
