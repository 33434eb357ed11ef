"""Writes a round's blocks into the program's input tables."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from specc.runtime.artifact.plan import LaunchPlan
from specc.runtime.artifact.tables import COLUMNS
from specc.runtime.engine.blocks import Block
from specc.runtime.engine.scoring import ranked_tokens
from specc.runtime.engine.slot_table import SlotTable
from specc.runtime.executors.memory import Memory

_WORD = 2**32 - 1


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
    """The device waits for this, so a block costs few calls, and rows that have not changed are left."""

    def __init__(self, plan: LaunchPlan, memory: Memory, slots: SlotTable | None) -> None:
        self._plan, self._memory, self._slots = plan, memory, slots
        self._first_result = memory.end_of("outcome", 0)
        # An older program has fewer columns, perhaps in another order.
        self._sequence_order, self._sampling_order = (
            itemgetter(*map(COLUMNS[table].index, plan.columns[table])) for table in ("sequence", "sampling")
        )
        formats = ("I" if name.startswith("seed") else "i" for name in plan.columns["sequence"])
        self._sequence_row = struct.Struct("".join(formats))

    def write(self, blocks: Sequence[Block]) -> tuple[Extent, dict[int, int]]:
        """Also returns where the watched rows of each block that has any start, among the scored rows."""
        memory, first_watched = self._memory, {}
        tokens, sequences, positions, slots, parents, scored, masked = (list[int]() for _ in range(7))
        pack, arena, offset = self._sequence_row.pack_into, memory.arena.data, memory.end_of("sequences", 0)
        row_bytes = memory.end_of("sequences", 1) - offset
        unread, has_tree, is_ranked = 0, False, False
        for number, block in enumerate(blocks):
            request, start, first, count = block.request, block.start, len(tokens), len(block.tokens)
            tokens += block.tokens
            sequences += [number] * count
            slots += (span := range(start, start + count))
            parents.append(-1)
            if block.parents:
                has_tree = True
                positions.append(start)
                for parent in block.parents[1:]:
                    positions.append(positions[first + parent] + 1)
                    parents.append(first + parent)
            else:
                positions += span
                parents += range(first, first + count - 1)
            if block.watched:
                first_watched[number] = len(scored)
                scored += [first + row for row in block.watched]
            first_scored = len(scored)
            scored += range(first + count - block.scored, first + count)
            if block.masks:
                for i, bits in block.masks.items():
                    memory.buffers["masks"][first_scored + i].view(np.uint8)[: len(bits)] = bits
                    masked.append(first_scored + i)
            if self._slots:
                memory.put("slot_table", number, self._slots.row(number, block, first))
            sampling, prompt_length, ranked = request.sampling, len(request.prompt), ranked_tokens(block)
            fields = (  # as in `SequenceField`
                first,
                count,
                first_scored,
                block.scored,
                0 if block.scored else request.text(start + count, 1)[0],
                prompt_length,
                request.tokens_left,
                prompt_length + request.min_tokens,
                len(request.end_ids),
                len(sampling.logit_bias),
                sampling.seed & _WORD,
                sampling.seed >> 32 & _WORD,
                sampling.choice,
                sampling.top_k,
                ranked,
                block.draft_steps,
                block.absorbed,
                0,
                block.tree_size,
                block.teaches,
            )
            pack(arena, offset + number * row_bytes, *self._sequence_order(fields))
            if block.draft_steps > 0:
                unread += start + count + 1 - block.absorbed
            if ranked >= 0:
                is_ranked = True

        is_masked = [0] * len(scored)
        for each in masked:
            is_masked[each] = 1
        memory.put("tokens", 0, tokens)
        self._write_table("rows", "row", sequence=sequences, position=positions, slot=slots, parent=parents)
        self._write_table("scored", "scored", row=scored, masked=is_masked)
        memory.set_count("sequences", len(blocks))
        last_input = self._update_lasting(blocks), len(blocks)
        extent = Extent(
            rows=len(tokens),
            scored=len(scored),
            sequences=len(blocks),
            steps=max([block.draft_steps for block in blocks]),
            unread=min(unread, 2 * self._plan.max_rows),
            has_tree=has_tree,
            inputs_end=memory.end_of("masks", len(scored)) if masked else memory.end_of(*last_input),
            grows_tree=any(block.tree_size for block in blocks),
            results_start=0 if is_ranked else self._first_result,
        )
        return extent, first_watched

    def _write_table(self, name: str, kind: str, **columns: list[int]) -> None:
        for number, column in enumerate(self._plan.columns[kind]):
            self._memory.put_column(name, number, values := columns[column])
        self._memory.set_count(name, len(values))

    def _update_lasting(self, blocks: Sequence[Block]) -> str:
        """The tables whose rows seldom change. Returns the last one in the arena that the round reads."""
        memory = self._memory
        memory.update("sampling", [self._sampling_order(_sampling_fields(block)) for block in blocks])
        memory.update("end_ids", [block.request.end_ids for block in blocks])
        memory.update("page_table", [block.pages for block in blocks])
        if self._plan.window:
            memory.update("window_table", [block.window_table(memory.window_pages) for block in blocks])
        if not any(biases := [block.request.sampling.logit_bias for block in blocks]):
            return "page_table"
        memory.update("bias_ids", [list(each) for each in biases])
        memory.update("bias_values", [list(each.values()) for each in biases])
        return "bias_values"


def _sampling_fields(block: Block) -> tuple[float, ...]:
    """As in `Sampling`."""
    sampling, odds = block.request.sampling, block.odds
    return (
        sampling.temperature,
        sampling.top_p,
        sampling.min_p,
        sampling.repetition_penalty,
        sampling.frequency_penalty,
        sampling.presence_penalty,
        block.min_survival,
        odds["first_odds"],
        odds["rival_odds"],
        odds["beside_odds"],
        odds["alone_odds"],
        1.0,
        odds["table_beside_odds"],
        odds["table_alone_odds"],
    )
