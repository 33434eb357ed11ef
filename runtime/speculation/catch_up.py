"""Whether a small model should read the text that it has skipped, which it must before it can draft."""

from collections import deque
from statistics import fmean

from specc.runtime.engine.request import Request
from specc.runtime.speculation.costs import SmallModelCosts

_MEMORY, _PRIOR_TOKENS = 0.98, 8
_ANSWERS_KEPT = 32
_TRIAL_SHARE = 0.01  # of the engine's time, for a drafter that has not been paying


class CatchUp:
    """It weighs the reading against what drafting would save over the rest of the answer."""

    def __init__(self, costs: SmallModelCosts) -> None:
        self.costs, self._answers = costs, deque[int](maxlen=_ANSWERS_KEPT)
        self._saved = self._tokens = 0.0  # by drafting, lately; both in plain tokens' time
        self._allowance = self._dearest = 0.0  # seconds

    def pays(self, request: Request, behind: int, round_seconds: float, sequences: int) -> bool:
        """`round_seconds` is a plain round of all the `sequences`, each of which waits for the reading."""
        seconds = behind * self.costs.prefill
        hoped = (1 - self.costs.step / round_seconds) / 2  # a step that is always right makes two tokens
        if not seconds:
            return hoped > 0
        self._dearest = max(self._dearest, seconds)
        seen = (self._saved + _PRIOR_TOKENS * hoped) / (self._tokens + _PRIOR_TOKENS)
        saving = max(seen, hoped) if seconds <= self._allowance else seen
        return hoped > 0 and seconds * sequences <= saving * self._rest(request) * round_seconds

    def note_round(self, seconds: float, positions_read: int) -> None:
        self._allowance += _TRIAL_SHARE * seconds - positions_read * self.costs.prefill
        self._allowance = min(max(self._allowance, 0.0), self._dearest)

    def note_drafting(self, saved: float, tokens: int) -> None:
        self._saved, self._tokens = self._saved * _MEMORY + saved, self._tokens * _MEMORY + tokens

    def note_answer(self, length: int) -> None:
        self._answers.append(length)

    def _rest(self, request: Request) -> float:
        """The tokens to come, going by recent answers that got this far, and by its own length again."""
        done = len(request.token_ids)
        return min(
            fmean([done, *(each - done for each in self._answers if each > done)]), request.tokens_left
        )
