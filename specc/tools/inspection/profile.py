"""Where a round's time goes, kernel by kernel."""

import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from specc.runtime.artifact import Artifact
from specc.runtime.engine.request import Request
from specc.runtime.errors import SpeccError
from specc.runtime.executors.cpu import NativeExecutor
from specc.runtime.loading import open_engine
from specc.tools.inspection.calls import OutlinedCall, schedules

FORMAT_VERSION = 1
_PROMPT_TOKENS, _ROUNDS = 256, 21


class _Stopwatch:
    def __init__(self, executor: NativeExecutor) -> None:
        self._executor, self.close = executor, executor.close
        self.laps: list[list[float | None]] = []

    def run(self, schedule: Sequence[str], extent: object, rounds: int = 1) -> tuple[float, float]:
        self.laps.append([each for entry in schedule for each in self._executor.run_timed(entry)])
        return 0.0, 0.0


def profile(artifact: Artifact, threads: int | None) -> dict[str, Any]:
    """Medians over greedy rounds at the longest draft, after a prompt of random ids."""
    options, chooser = artifact.metadata.options, random.Random(0)
    if (options.device, options.backend) != ("cpu", "tvm"):
        raise SpeccError(
            "--profile times CPU kernels; compile with --device cpu --backend tvm, or use Nsight"
        )
    length = min(_PROMPT_TOKENS, options.context // 2)
    prompt = [chooser.randrange(artifact.metadata.target.vocabulary) for _ in range(length)]
    engine = open_engine(artifact, threads)
    try:
        assert isinstance(engine.rounds.executor, NativeExecutor)
        watch = engine.rounds.executor = _Stopwatch(engine.rounds.executor)
        engine.rounds.looped_rounds = 1
        engine.submit(Request(prompt, options.context - length, draft_tokens=options.max_draft_tokens))
        while len(watch.laps) <= _ROUNDS and engine.step():
            pass
    finally:
        engine.close()
    calls = [call for entry in schedules(artifact)["round"].values() for call in entry]
    kernels = _by_kernel(calls, watch.laps[1:])
    return {
        "format_version": FORMAT_VERSION,
        "prompt_tokens": length,
        "rounds": len(watch.laps) - 1,
        "kernels": kernels,
    }


def _by_kernel(calls: Sequence[OutlinedCall], laps: Sequence[Sequence[float | None]]) -> list[dict[str, Any]]:
    groups: dict[tuple[bool, str], list[tuple[OutlinedCall, float]]] = defaultdict(list)
    for call, times in zip(calls, zip(*laps, strict=True), strict=True):
        if ran := [each for each in times if each is not None]:
            groups[call.drafting, call.label].append((call, statistics.median(ran)))
    kernels = [
        {
            "kernel": label,
            "drafting": is_drafting,
            "launches": len(group),
            "seconds": sum(seconds for _, seconds in group),
            "weight_bytes": sum(call.weight_bytes for call, _ in group),
        }
        for (is_drafting, label), group in groups.items()
    ]
    return sorted(kernels, key=lambda each: each["seconds"], reverse=True)  # type: ignore[arg-type,return-value]
