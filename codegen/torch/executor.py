"""Runs the steps that `lower` wrote, on the runtime's buffers."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import specc.ir.ops  # noqa: F401  (fills OPS)
from specc.codegen.weights.file import Packed, map_weight_file
from specc.ir.descriptions import Description
from specc.ir.lazy import lazy, read
from specc.ir.op import OPS
from specc.ir.schemes import is_quantized
from specc.ir.types import ITEM_BYTES, Type
from specc.runtime.artifact.plan import TorchPlan

_MOST_DECODED_BYTES = 1 << 30


def map_weights(folder: Path, plan: TorchPlan) -> dict[str, Tensor]:
    """Quantized matrices are decoded once, up to `_MOST_DECODED_BYTES`, and the rest at each use."""
    file, room, weights = map_weight_file(folder), _MOST_DECODED_BYTES, dict[str, Tensor]()
    for name, entry in plan.weights.items():
        stored, rows, width, dtype = (file[entry.offset :], entry.capacity, entry.width, entry.dtype)
        if is_quantized(dtype):
            matrix = lazy(Packed(stored, Type(None, rows, width, dtype)))
            room -= 4 * matrix.numel()
            weights[name] = read(matrix) if room >= 0 else matrix
        else:
            flat = stored[: rows * entry.pitch * ITEM_BYTES[dtype]].view(getattr(torch, dtype))
            weights[name] = flat.view(rows, -1)[:, :width]
    return weights


class TorchExecutor:
    """`memory` is the runtime's, which this layer knows only by its arrays."""

    def __init__(self, plan: TorchPlan, memory: Any, weights: Mapping[str, Tensor]) -> None:
        self._plan, self._memory, self._weights = plan, memory, weights

    def run(self, schedule: Sequence[str], extent: object, rounds: int = 1) -> tuple[float, float]:
        drafting = sum(map(self._run, schedule))
        for _ in range(rounds - 1):
            if self._memory.counts["rows"][0]:
                drafting += sum(map(self._run, schedule))
        return drafting, 0.0

    @torch.no_grad()
    def _run(self, entry: str) -> float:
        values: dict[str, Tensor] = {}
        drafting_seconds = 0.0
        for step in self._plan.entries[entry]:
            started = time.perf_counter()
            results = OPS[step.op](*self._decoded(step.arguments, values))
            values.update(
                zip(step.results, results if isinstance(results, tuple) else [results], strict=True)
            )
            for name in step.frees:
                values.pop(name, None)
            drafting_seconds += (time.perf_counter() - started) * step.drafting
        for name, encoded in self._plan.results[entry].items():
            if name in self._memory.buffers:
                value = self._decoded(encoded, values)
                self._memory.buffers[name][: len(value)] = value.numpy()
                self._memory.counts[self._plan.buffers[name].extent][0] = len(value)
        return drafting_seconds

    def close(self) -> None:
        self._weights = {}

    def _decoded(self, argument: Any, values: dict[str, Tensor]) -> Any:
        if isinstance(argument, list):
            return tuple(self._decoded(each, values) for each in argument)
        if not isinstance(argument, dict):
            return argument
        ((kind, name),) = argument.items()
        if kind == "description":
            return Description.from_json(name)
        if kind != "input":
            return (values if kind == "value" else self._weights)[name]
        if name in self._memory.state:
            dtype = getattr(torch, self._plan.state[name].dtype)
            return torch.from_numpy(self._memory.state[name]).view(dtype)
        return torch.from_numpy(self._memory.live(name))
