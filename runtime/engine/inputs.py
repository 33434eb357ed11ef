"""Writes a round's blocks into the program's input tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, count
from operator import is_not
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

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


class Carried(NamedTuple):
    """The first sequences of a round, laid out already. All their rows are scored, and none is masked."""

    requests: list[Request]
    pages: list[Sequence[int]]
    window_pages: list[Sequence[int]]
    columns: Mapping[str, NDArray[Any]]  # of all the tables, and the "tokens"
    rows: int
    steps: int
    unread: int
    has_tree: bool
    grows_tree: bool


NOTHING_CARRIED = Carried([], [], [], {}, 0, -1, 0, False, False)


def instructions(blocks: Sequence[Block]) -> dict[str, Sequence[int]]:
    """Columns that do not depend on a block's rows."""
    return {
        "tokens_left": [each.request.tokens_left for each in blocks],
        "top_logprobs": list(map(ranked_tokens, blocks)),
        "draft_steps": [each.draft_steps for each in blocks],
        "round": [0] * len(blocks),
        "tree_size": [each.tree_size for each in blocks],
        "teaches": [each.teaches for each in blocks],
    }


def pacing(blocks: Sequence[Block]) -> dict[str, Sequence[float]]:
    """Likewise, but read only by the drafter."""
    odds = {name: [each.odds[name] for each in blocks] for name in EVEN_ODDS}
    return {"min_survival": [each.min_survival for each in blocks], **odds}


class Inputs:
    """The device waits for this. So it works by column, and leaves what has not changed."""

    def __init__(self, plan: LaunchPlan, memory: Memory, slots: SlotTable | None) -> None:
        self._plan, self._memory, self._slots = plan, memory, slots
        self._first_result = memory.end_of("outcome", 0)
        self._bias_count = plan.columns["sequence"].index("bias_count")
        self._requests = list[Request]()
        self._options = WeakKeyDictionary[Request, dict[str, Sequence[float]]]()
        self.masked: list[tuple[int, Block, int]] = []  # a scored row, and its place in its block

    def write(
        self, blocks: Sequence[Block], carried: Carried = NOTHING_CARRIED
    ) -> tuple[Extent, dict[int, int]]:
        """All but the masks. Also returns each block's first watched row, among the scored rows."""
        memory, seat = self._memory, len(carried.requests)
        self._write_requests(everyone := carried.requests + [each.request for each in blocks])
        if seat:
            self._write_carried(carried.columns)
        counts = [len(each.tokens) for each in blocks]
        *firsts, rows = accumulate(counts, initial=carried.rows)
        has_tree = self._write_rows(blocks, seat, carried.rows)
        first_scored, scored = self._write_scored(blocks, firsts, carried.rows)
        columns = instructions(blocks) | {
            "first_row": firsts,
            "row_count": counts,
            "first_scored": first_scored,
            "scored_count": [each.scored for each in blocks],
            "next_token": [0 if x.scored else x.request.text(x.start + len(x.tokens), 1)[0] for x in blocks],
            "absorbed": [each.absorbed for each in blocks],
        }
        self._write_columns("sequences", columns, seat)
        memory.set_count("sequences", len(everyone))
        steps, grows_tree = max([carried.steps, *columns["draft_steps"]]), any(columns["tree_size"])
        if steps > 0 or grows_tree:
            self._write_columns("sampling", pacing(blocks), seat)
        self._write_state(carried, blocks, firsts)
        unread = [x.start + len(x.tokens) + 1 - x.absorbed for x in blocks if x.draft_steps > 0]
        has_bias = any(memory.get_column("sequences", self._bias_count, len(everyone)))
        extent = Extent(
            rows=rows,
            scored=scored,
            sequences=len(everyone),
            steps=steps,
            unread=min(carried.unread + sum(unread), 2 * self._plan.max_rows),
            has_tree=has_tree or carried.has_tree,
            inputs_end=memory.end_of("bias_values" if has_bias else "page_table", len(everyone)),
            grows_tree=grows_tree or carried.grows_tree,
            results_start=0 if max(columns["top_logprobs"], default=-1) >= 0 else self._first_result,
        )
        return extent, {i: first_scored[i] - len(x.watched) for i, x in enumerate(blocks) if x.watched}

    def write_masks(self) -> range:
        """Of the `masked` rows. One whose block now has none allows every token. Returns their bytes."""
        for row, block, i in self.masked:
            mask, bits = self._memory.buffers["masks"][row].view(np.uint8), (block.masks or {}).get(i)
            if bits is None:
                mask[:] = 255
            else:
                mask[: len(bits)] = bits
        rows = [row for row, _, _ in self.masked]
        return range(self._memory.end_of("masks", min(rows)), self._memory.end_of("masks", max(rows) + 1))

    def _write_carried(self, columns: Mapping[str, NDArray[Any]]) -> None:
        self._memory.buffers["tokens"][: len(columns["tokens"]), 0] = columns["tokens"]
        for table, kind in _KINDS.items():
            buffer = self._memory.buffers[table]
            for number, name in enumerate(self._plan.columns[kind]):
                if (values := columns.get(name)) is not None:
                    buffer[: len(values), number] = values

    def _write_rows(self, blocks: Sequence[Block], seat: int, start: int) -> bool:
        """From row `start` and sequence `seat` on. Returns whether there is a tree."""
        sequences, slots, first, has_tree = list[int](), list[int](), 0, False
        for number, block in enumerate(blocks, seat):
            sequences += [number] * len(block.tokens)
            slots += range(block.start, block.start + len(block.tokens))
        positions, parents = slots[:], list(range(start - 1, start + len(slots) - 1))
        for block in blocks:
            parents[first] = -1
            if block.parents:
                has_tree = True
                for row, parent in enumerate(block.parents[1:], first + 1):
                    parents[row], positions[row] = start + first + parent, positions[first + parent] + 1
            first += len(block.tokens)
        self._memory.put("tokens", start, [token for each in blocks for token in each.tokens])
        columns = {"sequence": sequences, "position": positions, "slot": slots, "parent": parents}
        self._write_columns("rows", columns, start)
        self._memory.set_count("rows", start + len(slots))
        return has_tree

    def _write_scored(self, blocks: Sequence[Block], firsts: list[int], start: int) -> tuple[list[int], int]:
        """Returns where each block's anchor is among the scored rows, and their number."""
        rows, anchors, self.masked = list[int](), list[int](), []
        for block, first in zip(blocks, firsts, strict=True):
            if block.watched:
                rows += [first + row for row in block.watched]
            anchors.append(start + len(rows))
            end = first + len(block.tokens)
            rows += range(end - block.scored, end)
            if block.masks:
                self.masked += [(anchors[-1] + i, block, i) for i in block.masks]
        flags = [0] * len(rows)
        for row, _, _ in self.masked:
            flags[row - start] = 1
        self._write_columns("scored", {"row": rows, "masked": flags}, start)
        self._memory.set_count("scored", start + len(rows))
        return anchors, start + len(rows)

    def _write_state(self, carried: Carried, blocks: Sequence[Block], firsts: list[int]) -> None:
        memory = self._memory
        memory.update("page_table", carried.pages + [each.pages for each in blocks])
        if self._plan.window:
            tables = [each.window_table(memory.window_pages) for each in blocks]
            memory.update("window_table", carried.window_pages + tables)
        if self._slots:  # such sequences are never carried
            for number, (block, first) in enumerate(zip(blocks, firsts, strict=True)):
                memory.put("slot_table", number, self._slots.row(number, block, first))

    def _write_requests(self, requests: list[Request]) -> None:
        """The options of those that have changed places. It clears their other columns."""
        if requests == (known := self._requests):
            return
        self._requests = []  # in case of an interrupt
        for seat in [*compress(count(), map(is_not, requests, known)), *range(len(known), len(requests))]:
            if (rows := self._options.get(request := requests[seat])) is None:
                rows = self._options[request] = self._options_of(request)
            for table, row in rows.items():
                self._memory.put(table, seat, row)
        self._requests = requests

    def _options_of(self, request: Request) -> dict[str, Sequence[float]]:
        """Its row of each table, with what lasts as long as it does."""
        sampling, bias = request.sampling, request.sampling.logit_bias
        values = vars(sampling) | {
            "prompt_length": len(request.prompt),
            "min_length": len(request.prompt) + request.min_tokens,
            "end_count": len(request.end_ids),
            "bias_count": len(bias),
            "seed_low": _low_word(sampling.seed),
            "seed_high": _low_word(sampling.seed >> 32),
            "aside_odds": 1.0,
        }
        rows: dict[str, Sequence[float]] = {
            table: [values.get(name, 0) for name in self._plan.columns[_KINDS[table]]]
            for table in ("sequences", "sampling")
        }
        rows["end_ids"] = request.end_ids
        return rows | {"bias_ids": list(bias), "bias_values": list(bias.values())} if bias else rows

    def _write_columns(self, table: str, columns: Mapping[str, Sequence[float]], first: int) -> None:
        """An older program has fewer, perhaps in another order."""
        for number, name in enumerate(self._plan.columns[_KINDS[table]]):
            if values := columns.get(name):
                self._memory.put_column(table, number, values, first)


def _low_word(value: int) -> int:
    """As an int32."""
    return (value + 2**31) % 2**32 - 2**31
