"""From a checked artifact to an engine, on the back end that it was compiled for."""

import json
from pathlib import Path
from typing import Any

from specc.runtime.artifact import Artifact
from specc.runtime.engine import Engine
from specc.runtime.errors import SpeccError
from specc.runtime.gpu.executor import GpuExecutor
from specc.runtime.machine import usable_cores
from specc.runtime.memory import PLAN_FILE, Memory
from specc.runtime.native import NativeExecutor
from specc.runtime.rounds import Rounds


def open_engine(artifact: Artifact, threads: int | None = None) -> Engine:
    plan = json.loads((artifact.path / PLAN_FILE).read_bytes())
    return Engine(open_rounds(artifact.path, plan, artifact.manifest["options"]["backend"], threads))


def open_rounds(folder: Path, plan: dict[str, Any], backend: str, threads: int | None = None) -> Rounds:
    if "architecture" in plan:
        executor = GpuExecutor(folder, plan)
        return Rounds(plan, executor.memory, executor)
    memory = Memory(plan)
    if backend == "tvm":
        return Rounds(plan, memory, NativeExecutor(folder, plan, memory, threads or usable_cores()))
    if backend != "torch":
        raise SpeccError(f"{folder} is for the back end {backend}, which this specc lacks; upgrade specc")
    try:
        from specc.codegen.torch.executor import TorchExecutor, map_weights
    except ImportError as error:
        raise SpeccError(
            f"{folder} is for the torch back end; install torch or compile it for tvm"
        ) from error
    return Rounds(plan, memory, TorchExecutor(plan, memory, map_weights(folder, plan)))
