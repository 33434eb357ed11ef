"""Writes a round's blocks into the program's input tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from specc.runtime.artifact.plan import LaunchPlan
from specc.runtime.engine.blocks import Block
from specc.runtime.engine.request import Request
from specc.runtime.engine.scoring import ranked_tokens
from specc.runtime.engine.slot_table import SlotTable
from specc.runtime.executors.memory import Memory
from specc.runtime.speculation.drafts import EVEN_ODDS

_KINDS = {"rows": "row", "scored": "scored", "sequences": "sequence", "sampling": "sampling"}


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


class Inputs:
    """The device waits for this. So it works by column, and leaves what has not changed."""

    def __init__(self, plan: LaunchPlan, memory: Memory, slots: SlotTable | None) -> None:
        self._plan, self._memory, self._slots = plan, memory, slots
        self._first_result = memory.end_of("outcome", 0)
        self._requests, self._last_table = list[Request](), ""

    def write(self, blocks: Sequence[Block]) -> tuple[Extent, dict[int, int]]:
        """Also returns where the watched rows of each block that has any start, among the scored rows."""
        memory, plan, requests = self._memory, self._plan, [each.request for each in blocks]
        if requests != self._requests:
            self._requests = []  # in case of an interrupt
            self._last_table = self._write_options(requests)
            self._requests = requests
        counts = [len(each.tokens) for each in blocks]
        *firsts, rows = accumulate(counts, initial=0)
        has_tree = self._write_rows(blocks, firsts, rows)
        first_scored, scored, is_masked = self._write_scored(blocks, firsts)
        steps, sizes = [each.draft_steps for each in blocks], [each.tree_size for each in blocks]
        ranked = list(map(ranked_tokens, blocks))
        columns: dict[str, Sequence[int]] = {
            "first_row": firsts,
            "row_count": counts,
            "first_scored": first_scored,
            "scored_count": [each.scored for each in blocks],
            "next_token": [0 if x.scored else x.request.text(x.start + len(x.tokens), 1)[0] for x in blocks],
            "tokens_left": [each.tokens_left for each in requests],
            "top_logprobs": ranked,
            "draft_steps": steps,
            "absorbed": [each.absorbed for each in blocks],
            "round": [0] * len(blocks),
            "tree_size": sizes,
            "teaches": [each.teaches for each in blocks],
        }
        self._write_columns("sequences", columns)
        memory.set_count("sequences", len(blocks))
        if max(steps) > 0 or any(sizes):
            odds = {name: [each.odds[name] for each in blocks] for name in EVEN_ODDS}
            self._write_columns("sampling", {"min_survival": [each.min_survival for each in blocks], **odds})
        self._write_state(blocks, firsts)
        unread = [x.start + len(x.tokens) + 1 - x.absorbed for x in blocks if x.draft_steps > 0]
        extent = Extent(
            rows=rows,
            scored=scored,
            sequences=len(blocks),
            steps=max(steps),
            unread=min(sum(unread), 2 * plan.max_rows),
            has_tree=has_tree,
            inputs_end=memory.end_of(*(("masks", scored) if is_masked else (self._last_table, len(blocks)))),
            grows_tree=any(sizes),
            results_start=0 if max(ranked) >= 0 else self._first_result,
        )
        return extent, {i: first_scored[i] - len(x.watched) for i, x in enumerate(blocks) if x.watched}

    def _write_rows(self, blocks: Sequence[Block], firsts: list[int], rows: int) -> bool:
        """Returns whether there is a tree."""
        sequences = [number for number, each in enumerate(blocks) for _ in each.tokens]
        shifts = [each.start - first for each, first in zip(blocks, firsts, strict=True)]
        slots = [row + shifts[number] for row, number in enumerate(sequences)]
        positions, parents, has_tree = slots[:], list(range(-1, rows - 1)), False
        for block, first in zip(blocks, firsts, strict=True):
            parents[first] = -1
            if block.parents:
                has_tree = True
                for row, parent in enumerate(block.parents[1:], first + 1):
                    parents[row], positions[row] = first + parent, positions[first + parent] + 1
        self._memory.put("tokens", 0, [token for each in blocks for token in each.tokens])
        self._write_columns(
            "rows", {"sequence": sequences, "position": positions, "slot": slots, "parent": parents}
        )
        self._memory.set_count("rows", rows)
        return has_tree

    def _write_scored(self, blocks: Sequence[Block], firsts: list[int]) -> tuple[list[int], int, bool]:
        """Returns where each block's anchor is among the scored rows, their number, and if any is masked."""
        rows, anchors, masked = list[int](), list[int](), list[int]()
        for block, first in zip(blocks, firsts, strict=True):
            if block.watched:
                rows += [first + row for row in block.watched]
            anchors.append(len(rows))
            end = first + len(block.tokens)
            rows += range(end - block.scored, end)
            if block.masks:
                for i, bits in block.masks.items():
                    masked.append(anchors[-1] + i)
                    self._memory.buffers["masks"][masked[-1]].view(np.uint8)[: len(bits)] = bits
        flags = [0] * len(rows)
        for row in masked:
            flags[row] = 1
        self._write_columns("scored", {"row": rows, "masked": flags})
        self._memory.set_count("scored", len(rows))
        return anchors, len(rows), bool(masked)

    def _write_state(self, blocks: Sequence[Block], firsts: list[int]) -> None:
        memory = self._memory
        memory.update("page_table", [each.pages for each in blocks])
        if self._plan.window:
            memory.update("window_table", [each.window_table(memory.window_pages) for each in blocks])
        if self._slots:
            for number, (block, first) in enumerate(zip(blocks, firsts, strict=True)):
                memory.put("slot_table", number, self._slots.row(number, block, first))

    def _write_options(self, requests: list[Request]) -> str:
        """What lasts as long as a request. Returns the last table in the arena that their rounds read."""
        memory, options = self._memory, [each.sampling for each in requests]
        columns = {
            "prompt_length": [len(each.prompt) for each in requests],
            "min_length": [len(each.prompt) + each.min_tokens for each in requests],
            "end_count": [len(each.end_ids) for each in requests],
            "bias_count": [len(each.logit_bias) for each in options],
            "seed_low": [_low_word(each.seed) for each in options],
            "seed_high": [_low_word(each.seed >> 32) for each in options],
            "choice": [each.choice for each in options],
            "top_k": [each.top_k for each in options],
        }
        self._write_columns("sequences", columns)
        names = "temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"
        floats = {name: [getattr(each, name) for each in options] for name in names}
        self._write_columns("sampling", {**floats, "aside_odds": [1.0] * len(options)})
        memory.update("end_ids", [each.end_ids for each in requests])
        if not any(columns["bias_count"]):
            return "page_table"
        memory.update("bias_ids", [list(each.logit_bias) for each in options])
        memory.update("bias_values", [list(each.logit_bias.values()) for each in options])
        return "bias_values"

    def _write_columns(self, table: str, columns: Mapping[str, Sequence[float]]) -> None:
        """An older program has fewer, perhaps in another order."""
        for number, name in enumerate(self._plan.columns[_KINDS[table]]):
            if name in columns:
                self._memory.put_column(table, number, columns[name])


def _low_word(value: int) -> int:
    """As an int32."""
    return (value + 2**31) % 2**32 - 2**31
