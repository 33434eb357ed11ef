"""From a checked artifact to an engine, on the back end that it was compiled for."""

import json
import pkgutil
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from specc.runtime.artifact import Artifact
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.rounds import Rounds
from specc.runtime.errors import SpeccError
from specc.runtime.executors.cpu import NativeExecutor
from specc.runtime.executors.gpu.executor import GpuExecutor
from specc.runtime.executors.machine import cpu_name, usable_cores
from specc.runtime.executors.memory import PLAN_FILE, Memory
from specc.runtime.options import real_number
from specc.runtime.speculation import costs

_IDLE_BYTES = 1 << 30  # of cached prefixes, unless the user gives the cache's size


def open_engine(
    artifact: Artifact, threads: int | None = None, cache_gb: float | None = None, prefix_cache: bool = False
) -> Engine:
    text, backend = (artifact.path / PLAN_FILE).read_bytes(), artifact.manifest["options"]["backend"]
    plan = json.loads(text)
    pages = None if cache_gb is None else _pages_within(plan, cache_gb)
    rounds = open_rounds(artifact.path, plan, backend, threads, pages)
    idle = (pages or max(_IDLE_BYTES // plan["page_bytes"], 1)) * prefix_cache
    return Engine(rounds, cost_table(text, backend, threads, rounds), idle)


def cost_table(
    plan: bytes, backend: str, threads: int | None, rounds: Rounds
) -> Callable[[Rounds, int], costs.Table] | None:
    """The reference back end is too slow to be worth timing."""
    device = (
        rounds.executor.device.name if isinstance(rounds.executor, GpuExecutor) else threads or usable_cores()
    )
    key = xxhash.xxh3_128_hexdigest(plan + f"{platform.node()} {cpu_name()} {device}".encode())
    return None if backend == "torch" else partial(costs.stored, key)


def _pages_within(plan: dict[str, Any], cache_gb: float) -> int:
    least = -(-(plan["buffers"]["committed"]["width"] + 2) // plan["page_size"])
    if (pages := int(real_number("cache_gb", cache_gb, 0, 1e5) * 1e9) // plan["page_bytes"]) < least:
        raise SpeccError(
            f"cache_gb is too small for a request; give over {least * plan['page_bytes'] / 1e9:.3g}"
        )
    return pages


def open_rounds(
    folder: Path, plan: dict[str, Any], backend: str, threads: int | None = None, pages: int | None = None
) -> Rounds:
    if "architecture" in plan:
        executor = GpuExecutor(folder, plan, pages)
        return Rounds(plan, executor.memory, executor)
    memory = Memory(plan, pages)
    if backend == "tvm":
        return Rounds(plan, memory, NativeExecutor(folder, plan, memory, threads or usable_cores()))
    if backend != "torch":
        raise SpeccError(f"{folder} is for the back end {backend}, which this specc lacks; upgrade specc")
    try:
        reference = pkgutil.resolve_name("specc.codegen.torch.executor")  # the one back end that needs torch
    except ImportError as error:
        raise SpeccError(
            f"{folder} is for the torch back end; install torch or compile it for tvm"
        ) from error
    return Rounds(plan, memory, reference.TorchExecutor(plan, memory, reference.map_weights(folder, plan)))
