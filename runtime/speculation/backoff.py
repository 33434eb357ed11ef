"""Whether the drafter pays for itself, and how long drafting pauses when it does not."""

from dataclasses import dataclass

_PATIENCE = 2.0  # plain rounds' worth of loss before a pause
_FIRST_PAUSE, _LONGEST_PAUSE, _PAUSE_GROWTH = 16, 256, 4
_REQUEST_CREDIT, _ENGINE_CREDIT = 8.0, 64.0
_BLOCK_GROWTH = 3


@dataclass
class Backoff:
    """`balance` is the time that drafting has saved, in plain rounds.

    Each request has one. So has each size of batch, so that a request need not relearn what others found.
    """

    balance: float = 0.0
    most_credit: float = _ENGINE_CREDIT
    paused_for: int = 0
    next_pause: int = _FIRST_PAUSE

    @property
    def is_long_paused(self) -> bool:
        return self.paused_for > _FIRST_PAUSE

    def for_request(self) -> "Backoff":
        """It opens with a share of this one's credit."""
        return Backoff(max(self.balance, 0.0) * _REQUEST_CREDIT / self.most_credit, _REQUEST_CREDIT)

    def settle(self, gained: float) -> None:
        """Pauses a drafter that costs more than it earns, for longer each time."""
        if self.paused_for:
            self.paused_for -= 1
            return
        self.balance = min(self.balance + gained, self.most_credit)
        if self.balance > _PATIENCE:
            self.next_pause = _FIRST_PAUSE
        elif self.balance < -_PATIENCE:
            self.paused_for, self.balance = self.next_pause, 0.0
            self.next_pause = min(_PAUSE_GROWTH * self.next_pause, _LONGEST_PAUSE)

    def steps(self, most: int, verified: int | None) -> int:
        """A block cannot stop early, so it is kept near the length that was just `verified`."""
        return 0 if self.paused_for else most if verified is None else min(most, verified + _BLOCK_GROWTH)
