"""One round: blocks of tokens into the program's buffers, its calls, and the results back out."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, runtime_checkable

from specc.runtime.artifact.plan import LaunchPlan
from specc.runtime.engine.blocks import Block, BlockResult
from specc.runtime.engine.inputs import Carried, Extent, Inputs
from specc.runtime.engine.request import TokenLogprobs
from specc.runtime.engine.scoring import read_prompt_logprobs
from specc.runtime.engine.slot_table import SlotTable
from specc.runtime.executors.memory import Memory
from specc.runtime.speculation.drafts import CHAIN, NO_DRAFTS, Drafts

DRAFT_TABLES = ("drafts", "draft_parents", "confidences", "origins")


class Executor(Protocol):
    def run(self, schedule: Sequence[str], extent: Extent, rounds: int = 1) -> tuple[float, float]:
        """Calls the entry points, again for each of `rounds` while there are rows.

        Returns the seconds spent drafting, and on set-up that will not recur.
        """

    def close(self) -> None: ...


@runtime_checkable
class Overlapping(Protocol):
    """An executor whose device works while the host does."""

    def run_beside(
        self,
        schedule: Sequence[str],
        extent: Extent,
        masks: Callable[[], range] | None,
        meanwhile: Callable[[], None],
    ) -> tuple[float, float]:
        """As `run`. It queues what needs no masks, and calls `masks`, which writes those bytes of the arena.
        Then it queues the rest, and calls `meanwhile`, which must not touch the arena.
        """


class Rounds:
    """`seconds` and `drafting_seconds` are those of the last round."""

    def __init__(self, plan: LaunchPlan, memory: Memory, executor: Executor) -> None:
        self.plan, self.memory, self.executor = plan, memory, executor
        self.page_size, self.max_drafts = plan.page_size, plan.max_drafts
        self.max_rows, self.max_sequences = plan.max_rows, plan.max_sequences
        self.max_scored = plan.max_scored
        self.drafter, self.looped_rounds = plan.drafter, plan.loop.rounds if plan.loop else 1
        self._slots = SlotTable(plan.columns["slot"], plan.max_drafts) if plan.slot_bytes else None
        self._inputs = Inputs(plan, memory, self._slots)
        self._overlapping = executor if isinstance(executor, Overlapping) else None
        self.seconds = self.drafting_seconds = 0.0

    @property
    def can_overlap(self) -> bool:
        return self._overlapping is not None and self.looped_rounds == 1

    def run(self, blocks: Sequence[Block]) -> list[BlockResult]:
        started = time.perf_counter()
        extent, first_watched = self._inputs.write(blocks)
        if self._inputs.masked:
            extent = replace(extent, inputs_end=self._inputs.write_masks().stop)
        self.drafting_seconds, setup_seconds = self.executor.run(self._schedule(extent), extent)
        outcomes = self._read(blocks, first_watched)
        self.seconds = time.perf_counter() - started - setup_seconds
        return outcomes

    def run_beside(
        self,
        carried: Carried,
        blocks: Sequence[Block],
        fill_masks: Callable[[], None],
        meanwhile: Callable[[], None],
    ) -> list[BlockResult]:
        """For an `Overlapping` executor. The results are the blocks'; the others' stay in the tables."""

        def masks() -> range:
            fill_masks()
            return self._inputs.write_masks()

        assert self._overlapping
        started = time.perf_counter()
        extent, first_watched = self._inputs.write(blocks, carried)
        self.drafting_seconds, setup_seconds = self._overlapping.run_beside(
            self._schedule(extent), extent, masks if self._inputs.masked else None, meanwhile
        )
        outcomes = self._read(blocks, first_watched, len(carried.requests)) if blocks else []
        self.seconds = time.perf_counter() - started - setup_seconds
        return outcomes

    def loop(self, blocks: Sequence[Block]) -> list[list[BlockResult]]:
        """Each block's outcomes over `looped_rounds`, or until any ends. Every draft is verified.

        The blocks are chains with no masks and no log-probabilities, and have pages for every round.
        """
        extent, _ = self._inputs.write(blocks)
        rows = max(extent.rows, sum(block.draft_steps + 1 for block in blocks))
        unread = min(extent.unread + rows * self.looped_rounds, 2 * self.max_rows)
        extent = replace(extent, rows=rows, scored=rows, unread=unread)
        self.drafting_seconds, _ = self.executor.run(self.plan.schedules["loop"], extent, self.looped_rounds)
        return [self._read_log(number, last) for number, last in enumerate(self._read(blocks, {}))]

    def close(self) -> None:
        self.executor.close()

    def _schedule(self, extent: Extent) -> Sequence[str]:
        return self.plan.schedules["round" if extent.steps >= 0 or extent.grows_tree else "plain"]

    def _read(
        self, blocks: Sequence[Block], first_watched: dict[int, int], first: int = 0
    ) -> list[BlockResult]:
        """The blocks are the round's sequences from `first` on."""
        memory, columns = self.memory, self.plan.columns["outcome"]

        def outcome(name: str) -> list[int]:
            return memory.get_column("outcome", columns.index(name), len(blocks), first)

        if self._slots:
            for number, last_row in enumerate(outcome("last_row")):
                self._slots.note(number, last_row)
        committed, drafts = memory.get_rows("committed", outcome("count"), first), [NO_DRAFTS] * len(blocks)
        if any(proposed := outcome("proposed")):
            drafts = list(map(Drafts, *[memory.get_rows(name, proposed, first) for name in DRAFT_TABLES]))
        logprobs = [
            []
            if (top := block.request.top_logprobs) is None
            else self._logprobs(first + i, committed[i], top)
            for i, block in enumerate(blocks)
        ]
        written = map(BlockResult, committed, logprobs, outcome("absorbed"), outcome("drafted"), drafts)
        results = list(map(BlockResult.valid, written))
        for number, row in first_watched.items():
            results[number].prompt_logprobs = read_prompt_logprobs(memory, blocks[number], row)
        return results

    def _logprobs(self, number: int, committed: list[int], top: int) -> list[TokenLogprobs]:
        get, entries = self.memory.get, []
        for token, source in zip(committed, get("sources", number, len(committed)), strict=True):
            own, *best = get("logprobs", source, 1 + top)
            entries.append(
                TokenLogprobs(token, own, list(zip(get("top_ids", source, top), best, strict=True)))
            )
        return entries

    def _read_log(self, number: int, last: BlockResult) -> list[BlockResult]:
        done, *log = self.memory.buffers["log"][number].tolist()
        assert self.plan.loop
        outcomes, width = [], self.plan.loop.entry_width
        for start in range(0, (done - 1) * width, width):
            count, drafted, *tokens = log[start : start + width]
            drafts = tokens[self.max_drafts + 1 :][:drafted]
            chain = Drafts(drafts, [*range(-1, drafted - 1)], origins=[CHAIN] * drafted)
            outcomes.append(BlockResult(tokens[:count], [], last.absorbed, drafted, chain))
        return [*outcomes, last]
