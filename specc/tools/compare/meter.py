"""Rounds that note where their time goes, and that can have their drafts replaced."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from specc.runtime.engine.rounds import Block, BlockResult, Executor, Extent, Rounds


@dataclass(frozen=True)
class Lap:
    """One call in which every sequence was decoding."""

    seconds: float  # since the call before it ended, so with all that the host did between them
    native: float
    drafting: float
    outcomes: Sequence[Sequence[BlockResult]]  # of each sequence, in each round
    has_tree: bool


class _Timed:
    def __init__(self, executor: Executor) -> None:
        self._executor, self.close, self.seconds = executor, executor.close, 0.0

    def run(self, schedule: Sequence[str], extent: Extent, rounds: int = 1) -> tuple[float, float]:
        started = time.perf_counter()
        result = self._executor.run(schedule, extent, rounds)
        self.seconds = time.perf_counter() - started
        return result


class Meter(Rounds):
    def __init__(self, opened: Rounds) -> None:
        self.own_executor, self._timed, self._ended = opened.executor, _Timed(opened.executor), 0.0
        super().__init__(opened.plan, opened.memory, self._timed)
        self.laps: list[Lap] = []
        self.most_state_bytes = 0
        self.forced: dict[
            tuple[int, ...], list[int]
        ] = {}  # by prompt: what to draft at each place of the answer
        self.forced_confidence = 0.0
        self.answer_start = 0  # in a text that is scored alone. The logits that predict the rest are kept.
        self.answer_logits: list[NDArray[np.float32]] = []

    def run(self, blocks: Sequence[Block]) -> list[BlockResult]:
        outcomes = super().run(blocks)
        if blocks[0].request.cached_tokens is None:  # the profiler's, which no engine has admitted
            return outcomes
        for block, outcome in zip(blocks, outcomes, strict=True) if self.forced else ():
            done = len(block.request.token_ids) + len(outcome.committed)
            forced = self.forced[tuple(block.request.prompt)][done:][: outcome.steps]
            outcome.drafts.tokens[: len(forced)] = forced
            outcome.drafts.confidences[:] = [self.forced_confidence] * outcome.steps
        if watched := blocks[0].watched:
            first = max(self.answer_start - 1 - blocks[0].start, 0)
            self.answer_logits.append(self.memory.live("logits")[first : len(watched)].copy())
        self._note(blocks, [[each] for each in outcomes])
        return outcomes

    def loop(self, blocks: Sequence[Block]) -> list[list[BlockResult]]:
        self._note(blocks, outcomes := super().loop(blocks))
        return outcomes

    def _note(self, blocks: Sequence[Block], outcomes: list[list[BlockResult]]) -> None:
        before, self._ended = self._ended, time.perf_counter()
        held = sum(len(each.pages) * self.plan.page_bytes + self.plan.sequence_bytes for each in blocks)
        self.most_state_bytes = max(self.most_state_bytes, held)
        if all(each.request.token_ids for each in blocks):
            seconds = self._ended - before, self._timed.seconds, self.drafting_seconds
            self.laps.append(Lap(*seconds, outcomes, any(each.parents for each in blocks)))
