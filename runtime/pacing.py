"""How much to draft, from what rounds cost on this machine and how often drafts survive.

A draft is worth making, and then worth verifying, if its chance of being committed exceeds the tokens
that the time it takes would have earned anyway. None of this can change the output.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_MEMORY = 0.98  # of a measurement's weight is left a round later
_PATIENCE = 2.0  # plain rounds' worth of loss before a pause
_FIRST_PAUSE, _LONGEST_PAUSE = 16, 256


class _Line:
    """Seconds against a count, fitted with fading weights. Until counts vary, the slope is a prior."""

    def __init__(self, prior_share: float) -> None:
        self._prior_share = prior_share
        self._weight = self._x = self._y = self._xx = self._xy = 0.0

    def add(self, count: float, seconds: float) -> None:
        if self._weight > 4:
            seconds = min(seconds, 2 * self.at(count))  # a stall is not the cost of a round
        self._weight = self._weight * _MEMORY + 1
        dx, dy = count - self._x, seconds - self._y
        self._x += dx / self._weight
        self._y += dy / self._weight
        self._xx = self._xx * _MEMORY + dx * (count - self._x)
        self._xy = self._xy * _MEMORY + dx * (seconds - self._y)

    @property
    def slope(self) -> float:
        mean = self._y / max(self._x, 1)
        return min(max((self._xy + 4 * self._prior_share * mean) / (self._xx + 4), 0.0), mean)

    def at(self, count: float) -> float:
        return self._y + self.slope * (count - self._x)


@dataclass
class Account:
    """One request's record with speculation, in plain rounds gained."""

    balance: float = 0.0
    paused_for: int = 0
    next_pause: int = _FIRST_PAUSE


class Pacer:
    def __init__(self) -> None:
        self._verifying, self._drafting = _Line(prior_share=0.1), _Line(prior_share=1.0)
        self._tokens = self._seconds = 0.0
        self._sharpness = 1.0  # a draft is accepted with probability confidence ** sharpness
        self._evidence = 2.0
        self._first_chance = 0.5  # of a draft whose confidence is not known yet

    @property
    def _rate(self) -> float:
        """Tokens a second, and at least those of plain decoding."""
        return max(self._tokens / self._seconds, 1 / self._verifying.at(1)) if self._seconds else 0.0

    def min_survival(self) -> float:
        """The product of confidences below which one more step does not pay."""
        cost = (self._drafting.slope + self._verifying.slope) * self._rate
        return min(cost / self._first_chance, 1.0) ** (1 / self._sharpness)

    def worth_verifying(self, confidences: Sequence[float]) -> int:
        least, survival = self._verifying.slope * self._rate, 1.0
        for count, confidence in enumerate(confidences):
            survival *= confidence**self._sharpness
            if survival <= least:
                return count
        return len(confidences)

    def time_round(self, rows: int, steps: int, tokens: int, verifying: float, drafting: float) -> None:
        """For a round with no prefill in it."""
        self._verifying.add(rows, verifying)
        if steps:
            self._drafting.add(steps, drafting)
        self._tokens = self._tokens * _MEMORY + tokens
        self._seconds = self._seconds * _MEMORY + verifying + drafting

    def calibrate(self, confidences: Sequence[float], accepted: int) -> None:
        """Drafts after the first rejection were never judged."""
        for place, confidence in enumerate(confidences[: accepted + 1]):
            is_accepted = place < accepted
            # One Newton step on the likelihood, in the logarithm of the sharpness.
            surprise = -self._sharpness * math.log(min(max(confidence, 1e-3), 0.999))
            chance = math.exp(-surprise)
            self._evidence = max(self._evidence * _MEMORY + surprise**2 * chance / (1 - chance), 2.0)
            step = surprise * (chance - is_accepted) / (1 - chance) / self._evidence
            self._sharpness = min(max(self._sharpness * math.exp(max(step, -0.5)), 0.1), 50.0)
            self._first_chance = max(self._first_chance * _MEMORY + is_accepted * (1 - _MEMORY), 0.05)

    def settle(self, account: Account, verified: int, accepted: int, drafting: float) -> None:
        """Pauses a request whose drafts cost more than they earn, for longer each time."""
        if account.paused_for:
            account.paused_for -= 1
            return
        spent = (drafting + verified * self._verifying.slope) / self._verifying.at(1)
        account.balance = min(account.balance + accepted - spent, 4 * _PATIENCE)
        if account.balance > _PATIENCE:
            account.next_pause = _FIRST_PAUSE
        elif account.balance < -_PATIENCE:
            account.paused_for, account.balance = account.next_pause, 0.0
            account.next_pause = min(2 * account.next_pause, _LONGEST_PAUSE)
