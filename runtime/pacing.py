"""How much to draft and to verify, for one request or a batch. None of this can change the output.

A draft is worth making, and then worth verifying, if its chance of being committed exceeds the tokens
that the time it takes would have earned anyway. Time is counted in plain rounds of the same batch.
"""

from collections.abc import Sequence

from specc.runtime.costs import Costs

_MEMORY = 0.98  # of a measurement's weight is left a round later
_LEAST_SURVIVAL = 0.02  # a row that the table calls free is not quite
_SATURATED = 0.75  # of a token's time: if a draft's row costs more, even sure drafts hardly pay for drafting
_STALL = 2.0  # times the expected time, past which a round says nothing of costs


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


class Pacer:
    """`share` begins a round, and `time_round` ends it."""

    def __init__(self, costs: Costs) -> None:
        self.costs, self._step = costs, _Line()
        self._tokens = self._time = 0.0  # for each sequence, lately
        self._gain, self._next_chance = 1.0, 0.5
        self._scale = 0.0  # seconds as they are now, over the table's
        self._sequences, self._plain, self._expected, self._edge = 1, 1.0, 1.0, 0.0

    def is_saturated(self, sequences: int, cached: int) -> bool:
        """Whether a batch is bound by its rows. `cached` is the sum of its lengths."""
        costs = self.costs
        return costs.next_row(sequences, 0) * sequences > _SATURATED * costs.plain(sequences, cached)

    def share(self, offers: Sequence[tuple[list[float], int]], taken: int, room: int) -> list[int]:
        """How many drafts to verify for each sequence, from their falling chances and its length.

        `taken` rows are in the round already, the sequences' anchors among them, and `room` more would fit.
        """
        costs, counts, rows = self.costs, [0] * len(offers), taken
        self._sequences = len(offers)
        self._plain = self._expected = costs.plain(len(offers), sum(cached for _, cached in offers))
        rate = self._gain * len(offers) / self._plain
        ranked = sorted(((-x, i) for i, (chances, _) in enumerate(offers) for x in chances))[:room]
        for chance, i in ranked:
            cost = costs.next_row(rows, offers[i][1])
            if -chance <= max(cost * rate, _LEAST_SURVIVAL):
                break
            counts[i], rows, self._expected = counts[i] + 1, rows + 1, self._expected + cost
        self._edge += 0.1 * (costs.next_row(rows, offers[0][1]) * rate - self._edge)
        return counts

    def min_survival(self) -> float:
        """The chance below which a draft does not pay for one more step after it."""
        cost = self._step.slope * self._gain + max(self._edge, _LEAST_SURVIVAL)
        return min(cost / self._next_chance, 1.0)

    def time_round(self, tokens: int, steps: int, verifying: float, drafting: float) -> tuple[float, float]:
        """For a round of those sequences alone. Returns what drafting cost each, and a verified draft."""
        scale = verifying / self._expected
        self._scale += 0.1 * (min(scale, _STALL * self._scale) - self._scale) if self._scale else scale
        drafting /= self._scale * self._plain
        if steps:
            self._step.add(steps, drafting)
        self._tokens = self._tokens * _MEMORY + tokens / self._sequences
        self._time = self._time * _MEMORY + self._expected / self._plain + min(drafting, 10.0)
        self._gain = max(self._tokens / self._time, 1.0)
        return drafting, (self._expected / self._plain - 1) * self._sequences

    def note_first_choice(self, is_right: bool) -> None:
        self._next_chance = max(self._next_chance * _MEMORY + is_right * (1 - _MEMORY), 0.05)
