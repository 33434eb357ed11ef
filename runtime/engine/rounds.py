"""One round: blocks of tokens into the program's buffers, its calls, and the results back out."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from specc.runtime.artifact.plan import LaunchPlan
from specc.runtime.artifact.tables import NO_TOKEN
from specc.runtime.engine.blocks import Block, BlockResult
from specc.runtime.engine.request import TokenLogprobs
from specc.runtime.engine.scoring import ranked_tokens, read_prompt_logprobs
from specc.runtime.engine.slot_table import SlotTable
from specc.runtime.executors.memory import Memory
from specc.runtime.speculation.drafts import CHAIN, Drafts

_DRAFTS = ("drafts", "draft_parents", "confidences", "origins")


@dataclass(frozen=True)
class Extent:
    """What is known of a round's size before it runs."""

    rows: int
    scored: int
    sequences: int
    steps: int  # the most that a sequence drafts
    unread: int  # at least the positions that the drafter will be behind by
    has_tree: bool
    inputs_end: int  # in the arena
    grows_tree: bool = False
    results_start: int = 0  # in the arena


class Executor(Protocol):
    def run(self, schedule: Sequence[str], extent: Extent, rounds: int = 1) -> tuple[float, float]:
        """Calls the entry points, again for each of `rounds` while there are rows.

        Returns the seconds spent drafting, and on set-up that will not recur.
        """

    def close(self) -> None: ...


class Rounds:
    """`seconds` and `drafting_seconds` are those of the last round."""

    def __init__(self, plan: LaunchPlan, memory: Memory, executor: Executor) -> None:
        self.plan, self.memory, self.executor = plan, memory, executor
        self.page_size, self.max_drafts = plan.page_size, plan.max_drafts
        self.max_rows, self.max_sequences = plan.max_rows, plan.max_sequences
        self.max_scored = plan.max_scored
        self.drafter, self.looped_rounds = plan.drafter, plan.loop.rounds if plan.loop else 1
        self._first_result = memory.end_of("outcome", 0)
        self._slots = SlotTable(plan.columns["slot"], plan.max_drafts) if plan.slot_bytes else None
        self.seconds = self.drafting_seconds = 0.0

    def run(self, blocks: Sequence[Block]) -> list[BlockResult]:
        started = time.perf_counter()
        first_watched = self._write(blocks)
        extent = self._extent(blocks)
        schedule = self.plan.schedules["round" if extent.steps >= 0 or extent.grows_tree else "plain"]
        self.drafting_seconds, setup_seconds = self.executor.run(schedule, extent)
        outcomes = [self._read(number, block) for number, block in enumerate(blocks)]
        for number, first in first_watched.items():
            scores = read_prompt_logprobs(self.memory, blocks[number], first)
            outcomes[number] = replace(outcomes[number], prompt_logprobs=scores)
        self.seconds = time.perf_counter() - started - setup_seconds
        return outcomes

    def loop(self, blocks: Sequence[Block]) -> list[list[BlockResult]]:
        """Each block's outcomes over `looped_rounds`, or until any ends. Every draft is verified.

        The blocks are chains with no masks and no log-probabilities, and have pages for every round.
        """
        self._write(blocks)
        extent = self._extent(blocks)
        rows = max(extent.rows, sum(block.draft_steps + 1 for block in blocks))
        unread = min(extent.unread + rows * self.looped_rounds, 2 * self.max_rows)
        extent = replace(extent, rows=rows, scored=rows, unread=unread)
        self.drafting_seconds, _ = self.executor.run(self.plan.schedules["loop"], extent, self.looped_rounds)
        return [self._read_log(number, block) for number, block in enumerate(blocks)]

    def close(self) -> None:
        self.executor.close()

    def _extent(self, blocks: Sequence[Block]) -> Extent:
        scored, last_input = sum(x.scored + len(x.watched) for x in blocks), ("page_table", len(blocks))
        if any(block.masks for block in blocks):
            last_input = "masks", scored
        elif any(block.request.sampling.logit_bias for block in blocks):
            last_input = "bias_values", len(blocks)
        behind = (
            each.start + len(each.tokens) + 1 - each.absorbed for each in blocks if each.draft_steps > 0
        )
        return Extent(
            rows=sum(len(block.tokens) for block in blocks),
            scored=scored,
            sequences=len(blocks),
            steps=max(block.draft_steps for block in blocks),
            unread=min(sum(behind), 2 * self.max_rows),
            has_tree=any(block.parents for block in blocks),
            inputs_end=self.memory.end_of(*last_input),
            grows_tree=any(block.tree_size for block in blocks),
            results_start=0 if any(ranked_tokens(each) >= 0 for each in blocks) else self._first_result,
        )

    def _write(self, blocks: Sequence[Block]) -> dict[int, int]:
        """Returns where the watched rows of each block that has any start, among the scored rows."""
        memory, first_watched = self.memory, {}
        rows: dict[str, list[int]] = {"sequence": [], "position": [], "slot": [], "parent": []}
        scored: dict[str, list[int]] = {"row": [], "masked": []}
        positions = rows["position"]
        for number, block in enumerate(blocks):
            if block.watched:
                first_watched[number] = len(scored["row"])
                scored["row"] += [len(positions) + row for row in block.watched]
                scored["masked"] += [False] * len(block.watched)
            first, first_scored, count = len(positions), len(scored["row"]), len(block.tokens)
            self._write_sequence(number, block, first, first_scored)
            memory.put("tokens", first, block.tokens)
            for parent in block.parents or range(-1, count - 1):
                positions.append(block.start if parent < 0 else positions[first + parent] + 1)
                rows["parent"].append(-1 if parent < 0 else first + parent)
            rows["sequence"] += [number] * count
            rows["slot"] += range(block.start, block.start + count)
            for i, bits in block.masks.items():
                memory.buffers["masks"][first_scored + i].view(np.uint8)[: len(bits)] = bits
            scored["row"] += range(first + count - block.scored, first + count)
            scored["masked"] += [i in block.masks for i in range(block.scored)]
        self._write_table("rows", [rows[name] for name in self.plan.columns["row"]])
        self._write_table("scored", [scored[name] for name in self.plan.columns["scored"]])
        memory.set_count("sequences", len(blocks))
        return first_watched

    def _write_table(self, name: str, columns: list[list[int]]) -> None:
        self.memory.put(name, 0, [value for row in zip(*columns, strict=True) for value in row])
        self.memory.set_count(name, len(columns[0]))

    def _write_sequence(self, number: int, block: Block, first_row: int, first_scored: int) -> None:
        put, request = self.memory.put, block.request
        sampling, prompt = request.sampling, request.prompt
        values = {
            **vars(sampling),
            **block.odds,
            "aside_odds": 1.0,
            "first_row": first_row,
            "row_count": len(block.tokens),
            "first_scored": first_scored,
            "scored_count": block.scored,
            "next_token": 0 if block.scored else request.text(block.start + len(block.tokens), 1)[0],
            "prompt_length": len(prompt),
            "tokens_left": request.tokens_left,
            "min_length": len(prompt) + request.min_tokens,
            "end_count": len(request.end_ids),
            "bias_count": len(sampling.logit_bias),
            "seed_low": _signed(sampling.seed),
            "seed_high": _signed(sampling.seed >> 32),
            "top_logprobs": ranked_tokens(block),
            "draft_steps": block.draft_steps,
            "absorbed": block.absorbed,
            "min_survival": block.min_survival,
            "round": 0,
            "tree_size": block.tree_size,
            "teaches": block.teaches,
        }
        put("sequences", number, [values[name] for name in self.plan.columns["sequence"]])
        put("sampling", number, [values[name] for name in self.plan.columns["sampling"]])
        put("page_table", number, block.pages)
        if self.plan.window:
            put("window_table", number, block.window_table(self.memory.window_pages))
        if self._slots:
            put("slot_table", number, self._slots.row(number, block, first_row))
        put("end_ids", number, request.end_ids)
        if bias := sampling.logit_bias:
            put("bias_ids", number, list(bias))
            put("bias_values", number, list(bias.values()))

    def _read(self, number: int, block: Block) -> BlockResult:
        get, names = self.memory.get, self.plan.columns["outcome"]
        outcome = dict(zip(names, get("outcome", number, len(names)), strict=True))
        committed = get("committed", number, outcome["count"])
        if self._slots:
            self._slots.note(number, outcome["last_row"])
        logprobs = []
        if (top := block.request.top_logprobs) is not None:
            for token, source in zip(committed, get("sources", number, len(committed)), strict=True):
                own, *best = get("logprobs", source, 1 + top)
                ids = get("top_ids", source, top)
                logprobs.append(TokenLogprobs(token, own, list(zip(ids, best, strict=True))))
        drafts = Drafts(*(get(name, number, outcome["proposed"]) for name in _DRAFTS))
        result = BlockResult(committed, logprobs, outcome["absorbed"], outcome["drafted"], drafts)
        return result.first(committed.index(NO_TOKEN)) if NO_TOKEN in committed else result

    def _read_log(self, number: int, block: Block) -> list[BlockResult]:
        last, (done, *log) = self._read(number, block), self.memory.buffers["log"][number].tolist()
        assert self.plan.loop
        outcomes, width = [], self.plan.loop.entry_width
        for start in range(0, (done - 1) * width, width):
            count, drafted, *tokens = log[start : start + width]
            drafts = tokens[self.max_drafts + 1 :][:drafted]
            chain = Drafts(drafts, [*range(-1, drafted - 1)], origins=[CHAIN] * drafted)
            outcomes.append(BlockResult(tokens[:count], [], last.absorbed, drafted, chain))
        return [*outcomes, last]


def _signed(value: int) -> int:
    """The low 32 bits, as an int32."""
    return (value + 2**31) % 2**32 - 2**31
