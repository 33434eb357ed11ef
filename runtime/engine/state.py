"""What the engine asks of a model's state, whichever way that is stored."""

from collections.abc import Collection, Mapping
from typing import Protocol

from specc.runtime.engine.blocks import Block
from specc.runtime.engine.sequences import Sequence


class IntegrityError(AssertionError):
    """An audit found a fault in specc."""


def require(holds: object, invariant: str) -> None:
    if not holds:
        raise IntegrityError(f"it no longer holds that {invariant}")


class StateCache(Protocol):
    """The state of every running sequence, and of the prefixes that are kept for reuse.

    It speaks of positions, never of pages, so a kind may keep all of a sequence's, a window of them, or one
    fixed slot. Each question is apart from the change that it permits, so that several kinds can be asked
    before any of them is changed. A sequence goes through `open`, then `reserve` and `commit` for each
    round, then `release`.
    """

    @property
    def max_positions(self) -> int:
        """That one sequence could reserve, if it were alone."""

    @property
    def free_positions(self) -> int:
        """That could be reserved now, in all, by evicting idle prefixes."""

    def match(self, sequence: Sequence, limit: int) -> int:
        """The longest prefix of its text, up to `limit`, whose state is kept. Changes nothing."""

    def open(self, sequence: Sequence, prefix: int) -> int:
        """Gives it the state of a prefix that `match` has just found. Returns how much the drafter has."""

    def can_reserve(self, positions: Mapping[Sequence, int], with_headroom: bool = False) -> bool:
        """Whether all can grow to those lengths, with headroom for the others to grow. Changes nothing."""

    def reserve(self, sequence: Sequence, positions: int) -> None:
        """Lets a round write up to that length, as `can_reserve` allowed. May evict idle prefixes."""

    def prefill_stop(self, sequence: Sequence) -> int:
        """The position that its next chunk of prefill must not pass."""

    def locate(self, sequence: Sequence, block: Block) -> None:
        """Tells the block where its state is. `reserve` may still extend that."""

    def commit(self, sequence: Sequence) -> None:
        """The state before `sequence.cached` is now final. Only such state may be shared, never a draft's."""

    def release(self, sequence: Sequence) -> None:
        """Frees what it holds, except for prefixes that are worth keeping."""

    def forget_prefixes(self) -> None:
        """Evicts every prefix that no sequence holds."""

    def check_integrity(self, sequences: Collection[Sequence]) -> None:
        """Raises IntegrityError unless just these are open, and nothing is lost or wrongly shared."""
