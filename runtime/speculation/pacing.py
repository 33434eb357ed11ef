"""How much to draft and to verify, for one request or a batch. None of this can change the output.

A draft is worth making, and then worth verifying, if its chance of being committed exceeds the tokens
that the time it takes would have earned anyway. Time is counted in plain rounds of the same batch.
"""

import math
from collections.abc import Sequence

from specc.runtime.speculation.costs import Costs

_MEMORY = 0.98  # of a measurement's weight is left a round later
_LEAST_SURVIVAL = 0.02  # a row that the table calls free is not quite
_SATURATED = 0.75  # of a token's time: if a draft's row costs more, even sure drafts hardly pay for drafting
_LOOK_AHEAD = 8  # rows for each sequence, over which a dear one may be spread
_STALL = 2.0  # times the expected time, past which a round says nothing of costs
_STRETCH_RANGE, _STRETCH_STEP, _LARGEST_ERROR = (0.5, 2.0), 0.2, 0.3
_CONTRADICTION = 1.4  # the factor by which real rounds may differ from the table
# Faster rounds show that the table was measured on a busy machine. Slower ones may show only that it is now.
_FASTER_ROUNDS, _OTHER_ROUNDS = 24, 16384


class _Line:
    """A cost against a count, fitted with fading weights. Until counts vary, it goes through zero."""

    def __init__(self) -> None:
        self._weight = self._x = self._y = self._xx = self._xy = self.slope = 0.0

    def add(self, count: float, cost: float) -> None:
        if self._weight > 4:
            cost = min(cost, _STALL * (self._y + self.slope * max(count - self._x, 0)))
        self._weight = self._weight * _MEMORY + 1
        dx, dy = count - self._x, cost - self._y
        self._x += dx / self._weight
        self._y += dy / self._weight
        self._xx = self._xx * _MEMORY + dx * (count - self._x)
        self._xy = self._xy * _MEMORY + dx * (cost - self._y)
        mean = self._y / max(self._x, 1)
        self.slope = min(max((self._xy + 4 * mean) / (self._xx + 4), 0.0), mean)


class _Pace:
    """How the machine runs now, beside its table. Neighbours change its memory and its arithmetic apart."""

    def __init__(self) -> None:
        self.scale, self.stretch, self._usual_size = 0.0, 1.0, 0.0
        self.doubt = 0.0  # in the table; 1 is a run of rounds long enough to contradict it

    def add(self, rows: int, ratio: float) -> None:
        """`ratio` is a round's seconds over those expected. If it grows with rows, they are stretched."""
        size, (least, most) = math.log(rows), _STRETCH_RANGE
        if not self.scale:
            self.scale, self._usual_size = ratio, size
        error = min(max(math.log(ratio / self.scale), -_LARGEST_ERROR), _LARGEST_ERROR)
        stretch = self.stretch * math.exp(_STRETCH_STEP * error * (size - self._usual_size))
        self.stretch = min(max(stretch, least), most)
        self.scale += 0.1 * (min(ratio, _STALL * self.scale) - self.scale)
        self._usual_size += 0.1 * (size - self._usual_size)
        if self.scale < 1 / _CONTRADICTION:
            self.doubt += 1 / _FASTER_ROUNDS
        elif self.scale > _CONTRADICTION or not least < stretch < most:
            self.doubt += 1 / _OTHER_ROUNDS
        else:
            self.doubt = 0.0


class Pacer:
    """`share` begins a round, and `time_round` ends it."""

    def __init__(self, costs: Costs) -> None:
        self.costs, self._step, self._pace = costs, _Line(), _Pace()
        self._tokens = self._time = 0.0  # for each sequence, lately
        self._gain, self._next_chance = 1.0, 0.5
        self._sequences = self._rows = 1
        self._plain, self._expected, self._edge = 1.0, 1.0, 0.0
        self._step.slope = costs.drafter.step / costs.plain(1, 0)

    @property
    def doubt(self) -> float:
        """From 1 on, real rounds contradict the costs."""
        return self._pace.doubt

    @property
    def plain_seconds(self) -> float:
        """Of the last round's sequences, at the machine's present pace."""
        return self._pace.scale * self._plain

    def is_saturated(self, sequences: int, cached: int) -> bool:
        """Whether a batch is bound by its rows. `cached` is the sum of its lengths."""
        costs = self.costs
        return costs.usual_row(sequences) * sequences > _SATURATED * costs.plain(sequences, cached)

    def share(self, offers: Sequence[tuple[list[float], int]], taken: int, room: int) -> list[int]:
        """How many drafts to verify for each sequence, from their falling chances and its length.

        `taken` rows are in the round already, the sequences' anchors among them, and `room` more would fit.
        """
        costs, stretch, counts, rows = self.costs, self._pace.stretch, [0] * len(offers), taken
        self._plain = self._expected = costs.plain(len(offers), sum(cached for _, cached in offers), stretch)
        rate = self._gain * len(offers) / self._plain
        ranked = sorted(((-x, i) for i, (chances, _) in enumerate(offers) for x in chances))[:room]
        worth = best = added = 0.0
        # Dear rows may be worth the cheap ones after them, as when they bring in experts.
        for row, (chance, i) in enumerate(ranked, taken):
            if -chance <= _LEAST_SURVIVAL:
                break
            cost = costs.next_row(row, offers[i][1], stretch)
            worth, added = worth - chance - cost * rate, added + cost
            if worth > best:
                best, rows, self._expected = worth, row + 1, self._plain + added
        for _, i in ranked[: rows - taken]:
            counts[i] += 1
        edge = min(costs.next_row(rows, offers[0][1], stretch, run) for run in (1, _LOOK_AHEAD * len(offers)))
        self._edge += 0.1 * (edge * rate - self._edge)
        self._sequences, self._rows = len(offers), rows
        return counts

    def least_verified(self) -> float:
        """The chance below which a draft has not lately paid for its row."""
        return max(self._edge, _LEAST_SURVIVAL)

    def min_survival(self) -> float:
        """The chance below which a draft does not pay for one more step after it."""
        cost = self._step.slope * self._gain + self.least_verified()
        return min(cost / self._next_chance, 1.0)

    def time_round(self, tokens: int, steps: int, verifying: float, drafting: float) -> tuple[float, float]:
        """For a round of those sequences alone. Returns what drafting cost each, and a verified draft."""
        self._pace.add(self._rows, verifying / self._expected)
        drafting /= self.plain_seconds
        if steps:
            self._step.add(steps, drafting)
        self._tokens = self._tokens * _MEMORY + tokens / self._sequences
        self._time = self._time * _MEMORY + self._expected / self._plain + min(drafting, 10.0)
        self._gain = max(self._tokens / self._time, 1.0)
        return drafting, (self._expected / self._plain - 1) * self._sequences

    def note_first_choice(self, is_right: bool) -> None:
        self._next_chance = max(self._next_chance * _MEMORY + is_right * (1 - _MEMORY), 0.05)
