"""Takes decoding sequences from one round's results to the next round's inputs, as whole arrays.

It gives the tables that their blocks would, for a fraction of the host's time when there are many.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specc.runtime.artifact.tables import NO_TOKEN
from specc.runtime.engine.blocks import BlockResult
from specc.runtime.engine.inputs import Carried, instructions, pacing
from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import DRAFT_TABLES, Rounds
from specc.runtime.engine.sequences import Sequence
from specc.runtime.speculation.drafts import CHAIN, Drafts
from specc.runtime.speculation.pacing import Offers
from specc.runtime.speculation.policy import Batch

_Array = NDArray[Any]


class Seats:
    """A round's sequences, by their rows in its tables. It is made while the round runs, and then `read`."""

    def __init__(self, batch: Batch) -> None:
        self.sequences, self.blocks = [each for each, _ in batch], [block for _, block in batch]
        self.requests = [each.request for each in self.blocks]
        # The next round has this one's instructions for the drafter.
        columns = {**instructions(self.blocks), **pacing(self.blocks)}
        self.columns = {name: np.array(values) for name, values in columns.items()}
        self.is_adaptive = np.array([each.draft_tokens is None for each in self.requests])
        # The host must see each result of these before their next round.
        self._are_awaited = [
            not x.scored or x.request.top_logprobs is not None or bool(x.request.grammar or x.watched)
            for x in self.blocks
        ]
        self._last_ids = [{NO_TOKEN, *each.end_ids} for each in self.requests]
        self._numbers = np.arange(len(batch))

    def read(self, rounds: Rounds) -> None:
        """Copies the results, which the next round overwrites. Those that are `stopped` cannot be carried."""
        tables, count, names = rounds.memory.buffers, len(self.blocks), rounds.plan.columns["outcome"]
        self.outcome = outcome = dict(zip(names, tables["outcome"][:count].T.astype(int, "C"), strict=True))
        self._committed, self.width = tables["committed"][:count].copy(), outcome["proposed"].max()
        self.drafts = [tables[each][:count, : self.width].copy() for each in DRAFT_TABLES if self.width]
        self.anchors = self._committed[self._numbers, outcome["count"] - 1]
        self.tokens_left = self.columns["tokens_left"] - outcome["count"]
        ends = zip(
            self._are_awaited, self.tokens_left.tolist(), self.anchors.tolist(), self._last_ids, strict=True
        )
        self.stopped = {
            seat
            for seat, (is_awaited, left, token, last) in enumerate(ends)
            if is_awaited or left < 1 or token in last
        }
        self.fixed_counts = np.where(self.is_adaptive, 0, outcome["proposed"])

    def result(self, seat: int) -> BlockResult:
        count, absorbed, steps, proposed = (
            self.outcome[name].item(seat) for name in ("count", "absorbed", "drafted", "proposed")
        )
        drafts = Drafts(*[each[seat, :proposed].tolist() for each in self.drafts])
        return BlockResult(self._committed[seat, :count].tolist(), [], absorbed, steps, drafts).valid()


class _Trees(NamedTuple):
    """A row for each seat, and a column for its anchor and each draft."""

    parents: _Array  # as indices into the flattened array; an anchor is its own
    depths: _Array
    survivals: _Array


class Carry:
    """The sequences that go on from those `Seats`. Most keep theirs, so their options need no rewriting."""

    def __init__(self, last: Seats, running: Mapping[Request, Sequence]) -> None:
        now = zip(map(running.get, last.requests), last.sequences, strict=True)
        gone = last.stopped | {seat for seat, (present, past) in enumerate(now) if present is not past}
        self._last, self._order = last, _closed_up(len(last.sequences), gone)
        self._seats = np.array(self._order, int)
        self.sequences = [last.sequences[seat] for seat in self._order]
        self.is_adaptive, self.fixed_counts = last.is_adaptive[self._seats], last.fixed_counts[self._seats]

    def offers(self) -> Offers:
        """Of the adaptive sequences."""
        last, seats = self._last, self._seats[self.is_adaptive]
        if not last.width:
            return Offers(np.empty((len(seats), 0)), last.outcome["anchor"][seats])
        chances = self._trees.survivals.take(seats, 0)[:, 1:]
        for number in (last.tokens_left[seats] <= last.width).nonzero()[0].tolist():
            chances[number, last.tokens_left[seats[number]] - 1 :] = 0
        return Offers(chances, last.outcome["anchor"][seats])

    def laid_out(self, counts: _Array) -> Carried:
        """With that many drafts of each."""
        last, seats, sizes = self._last, self._seats, counts + 1
        columns, starts = {name: x[seats] for name, x in last.columns.items()}, last.outcome["anchor"][seats]
        firsts, owners = sizes.cumsum() - sizes, np.arange(len(seats)).repeat(sizes)
        slots = (rows := np.arange(len(owners))) + (starts - firsts)[owners]
        if len(rows) > len(seats):
            tokens, depths, parents, chains = self._drafted_rows(sizes)
            positions, parents[firsts] = starts[owners] + depths, -1
        else:
            tokens, positions, parents, chains = last.anchors[seats], slots, counts - 1, sizes
        absorbed, steps = np.minimum(last.outcome["absorbed"][seats], starts + chains), columns["draft_steps"]
        columns |= {
            "tokens": tokens,
            "sequence": owners,
            "position": positions,
            "slot": slots,
            "parent": parents,
        }
        columns |= {"row": rows, "masked": rows * 0, "first_row": firsts, "first_scored": firsts}
        columns |= {"row_count": sizes, "scored_count": sizes, "next_token": sizes * 0}
        columns |= {"tokens_left": last.tokens_left[seats], "absorbed": absorbed}
        blocks = [last.blocks[seat] for seat in self._order]
        return Carried(
            [each.request for each in blocks],
            [each.pages for each in blocks],
            [each.window_pages for each in blocks if each.window_pages is not None],
            columns,
            rows=len(rows),
            steps=int(steps.max()),
            unread=int((starts + sizes + 1 - absorbed)[steps > 0].sum()),
            has_tree=positions.tobytes() != slots.tobytes(),
            grows_tree=bool(columns["tree_size"].max()),
        )

    def _drafted_rows(self, sizes: _Array) -> tuple[_Array, _Array, _Array, _Array]:
        """Each row's token, depth and parent, in the order of `Drafts.laid_out`, and each chain's rows."""
        last, trees, pitch = self._last, self._trees, self._last.width + 1
        owners, places = (np.arange(pitch) < sizes[:, None]).nonzero()
        nodes = self._seats[owners] * pitch + places
        is_aside = _after(CHAIN, last.drafts[3]).take(nodes) & CHAIN == 0
        nodes = nodes[(2 * owners + is_aside).argsort(kind="stable")]
        rows = np.empty(trees.parents.size, int)
        rows[nodes] = np.arange(len(nodes))
        chains = sizes - np.bincount(owners[is_aside], minlength=len(sizes))
        tokens = _after(last.anchors, last.drafts[0]).take(nodes)
        return tokens, trees.depths.take(nodes), rows[trees.parents.take(nodes)], chains

    @cached_property
    def _trees(self) -> _Trees:
        last, (_, parents, confidences, _) = self._last, self._last.drafts
        is_draft = np.arange(last.width) < last.outcome["proposed"][:, None]
        anchors = np.arange(0, len(parents) * (last.width + 1), last.width + 1)[:, None]
        parents = up = _after(0, (parents + 1) * is_draft) + anchors
        depths, survivals = (
            _after(0, is_draft.astype(np.int32)),
            _after(1, np.where(is_draft, confidences, 0)),
        )
        for _ in range(int(last.width - 1).bit_length()):  # each step doubles the ancestors that are counted
            depths += depths.take(up)
            survivals *= survivals.take(up)
            up = up.take(up)
        return _Trees(parents, depths, survivals)


def _after(anchors: float | _Array, drafts: _Array) -> _Array:
    both = np.empty((len(drafts), 1 + drafts.shape[1]), drafts.dtype)
    both[:, 0], both[:, 1:] = anchors, drafts
    return both


def _closed_up(count: int, gone: set[int]) -> list[int]:
    """The last seats fill the gaps."""
    seats = list(range(count))
    for seat in sorted(gone, reverse=True):
        seats[seat] = seats[-1]
        seats.pop()
    return seats
