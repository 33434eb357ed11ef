"""How much to draft and to verify, for one request or a batch. None of this can change the output.

A draft is worth making, and then worth verifying, if its chance of being committed exceeds the tokens
that the time it takes would have earned anyway. Time is counted in plain rounds of the same batch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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


class Offers(NamedTuple):
    """A row for each sequence: its drafts' falling chances, padded with zeros, and its length."""

    chances: NDArray[np.float64]
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, sequences: Sequence[tuple[list[float], int]]) -> "Offers":
        width = max([len(each) for each, _ in sequences])
        chances = [each + [0.0] * (width - len(each)) for each, _ in sequences]
        return cls(np.array(chances), np.array([length for _, length in sequences]))

    def then(self, others: "Offers") -> "Offers":
        (count, width), (more, their_width) = self.chances.shape, others.chances.shape
        chances = np.zeros((count + more, max(width, their_width)))
        chances[:count, :width], chances[count:, :their_width] = self.chances, others.chances
        return Offers(chances, np.concatenate([self.lengths, others.lengths]))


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
    def __init__(self, costs: Costs) -> None:
        self.costs, self._step, self._pace = costs, _Line(), _Pace()
        self._tokens = self._time = 0.0  # for each sequence, lately
        self._gain, self._next_chance = 1.0, 0.5
        self._plain, self._edge = 1.0, 0.0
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

    def share(self, offers: Offers, taken: int, room: int) -> NDArray[np.int64]:
        """How many drafts to verify for each sequence.

        `taken` rows are in the round already, the sequences' anchors among them, and `room` more would fit.
        """
        costs, stretch, (chances, lengths) = self.costs, self._pace.stretch, offers
        rate = self._gain * len(lengths) / costs.plain(len(lengths), sum(lengths.tolist()), stretch)
        owners = (is_likely := chances > _LEAST_SURVIVAL).nonzero()[0]
        if len(owners):
            order = (negated := -chances[is_likely]).argsort()[:room]
            loss = negated[order].cumsum() + rate * costs.next_rows(taken, lengths[owners[order]], stretch)
            # Dear rows may be worth the cheap ones after them, as when they bring in experts.
            owners = owners[order[: np.concatenate([[0.0], loss]).argmin()]]
        runs = 1, _LOOK_AHEAD * len(lengths)
        edge = min(costs.next_row(taken + len(owners), int(lengths[0]), stretch, run) for run in runs)
        self._edge += 0.1 * (edge * rate - self._edge)
        return np.bincount(owners, minlength=len(lengths))

    def least_verified(self) -> float:
        """The chance below which a draft has not lately paid for its row."""
        return max(self._edge, _LEAST_SURVIVAL)

    def min_survival(self) -> float:
        """The chance below which a draft does not pay for one more step after it."""
        cost = self._step.slope * self._gain + self.least_verified()
        return min(cost / self._next_chance, 1.0)

    def time_round(
        self, sequences: list[tuple[int, int]], tokens: int, steps: int, verifying: float, drafting: float
    ) -> tuple[float, float]:
        """Takes each one's verified drafts and its length. Returns what drafting and all those rows cost."""
        count, stretch = len(sequences), self._pace.stretch
        self._plain = self.costs.plain(count, sum([cached for _, cached in sequences]), stretch)
        added = self.costs.verifying(sequences, stretch)
        self._pace.add(count + sum([drafts for drafts, _ in sequences]), verifying / (self._plain + added))
        drafting /= self.plain_seconds
        if steps:
            self._step.add(steps, drafting)
        self._tokens = self._tokens * _MEMORY + tokens / count
        self._time = self._time * _MEMORY + 1 + added / self._plain + min(drafting, 10.0)
        self._gain = max(self._tokens / self._time, 1.0)
        return drafting, added / self._plain * count

    def note_first_choice(self, is_right: bool) -> None:
        self._next_chance = max(self._next_chance * _MEMORY + is_right * (1 - _MEMORY), 0.05)
