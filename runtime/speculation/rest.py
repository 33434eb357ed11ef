"""Whether speculation pays for the host's own work, which counts when a round is very short."""

from specc.runtime.speculation.backoff import Backoff

_MEMORY, _STALL = 0.9, 2.0
_NEGLIGIBLE = 0.02  # of a round
_OPENING_CREDIT = 4.0  # rounds, so that a few unlucky ones do not start a rest


class Rest:
    """While it lasts, rounds are plain, with no lookup either. They show what the host costs anyway."""

    def __init__(self) -> None:
        self._backoff = Backoff(_OPENING_CREDIT)
        self._resting = self._speculating = 0.0  # the host's seconds in a round

    @property
    def is_on(self) -> bool:
        return self._backoff.paused_for > 0

    def note_resting(self, host: float) -> None:
        self._resting = _averaged(self._resting, host)
        self._backoff.settle(0.0)

    def note_speculating(self, host: float, plain: float, gained: float) -> None:
        """`plain` is the seconds of a plain round. Apart from the host, speculation `gained` that many."""
        self._speculating = _averaged(self._speculating, host)
        if (overhead := (self._speculating - self._resting) / (plain + self._resting)) > _NEGLIGIBLE:
            self._backoff.settle(gained - overhead)


def _averaged(mean: float, seconds: float) -> float:
    return mean * _MEMORY + min(seconds, _STALL * mean) * (1 - _MEMORY) if mean > 0 else seconds
