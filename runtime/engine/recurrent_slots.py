"""Recurrent state: a slot for each sequence, and checkpoints for prefix caching."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from specc.runtime.engine.blocks import SPARE_SLOT, Block
from specc.runtime.engine.pages import PagePool
from specc.runtime.engine.prefixes import HEADER_TOKENS, prefix_keys
from specc.runtime.engine.sequences import Sequence
from specc.runtime.engine.state import require

_PAGES_BETWEEN_STOPS = 128  # in a long prompt


@dataclass
class _Tenancy:
    has_drafter: bool  # when it was opened
    keys: Iterator[bytes]  # of the pages after those that `position` has passed
    position: int
    stops: set[int]  # the positions in its prompt whose checkpoints stay
    checkpoint: int | None = None  # that its next round reads, if not its own slot
    slot: int | None = None
    rolling: bytes | None = None  # the key of its latest other checkpoint, which the next one replaces


class RecurrentSlots:
    """A `StateCache`. A checkpoint is a slot that a sequence has left at a page's end, so nothing is copied.

    `seen` is another kind's `match`. Where that goes further than any checkpoint, two prompts part, and a
    third is likely to.
    """

    max_positions = free_positions = sys.maxsize

    def __init__(self, pool: PagePool, page_size: int, seen: Callable[[Sequence, int], int]) -> None:
        self.pool, self._size, self._seen = pool, page_size, seen
        self._tenancies: dict[Sequence, _Tenancy] = {}

    def match(self, sequence: Sequence, limit: int) -> int:
        keys = islice(prefix_keys(sequence.request, sequence.has_drafter, self._size), limit // self._size)
        return self._size * max((n for n, key in enumerate(keys, 1) if self.pool.has(key)), default=0)

    def open(self, sequence: Sequence, prefix: int) -> int:
        keys = prefix_keys(sequence.request, sequence.has_drafter, self._size)
        own = _Tenancy(sequence.has_drafter, keys, prefix, self._stops(sequence, prefix))
        for key in list(islice(keys, prefix // self._size))[-1:]:
            own.checkpoint, _ = self.pool.share(key)
        self._tenancies[sequence] = own
        return prefix

    def can_reserve(self, positions: Mapping[Sequence, int], with_headroom: bool = False) -> bool:
        return sum(self._tenancies[each].slot is None for each in positions) <= self.pool.free

    def reserve(self, sequence: Sequence, positions: int) -> None:
        if (own := self._tenancies[sequence]).slot is None:
            own.slot = self.pool.take()

    def prefill_stop(self, sequence: Sequence) -> int:
        ahead = (each for each in self._tenancies[sequence].stops if each > sequence.cached)
        return min(ahead, default=sequence.prefill_length)

    def locate(self, sequence: Sequence, block: Block) -> None:
        own = self._tenancies[sequence]
        assert own.slot is not None
        source = own.slot if own.checkpoint is None else own.checkpoint
        block.slots = SPARE_SLOT + 1 + source, SPARE_SLOT + 1 + own.slot

    def commit(self, sequence: Sequence) -> None:
        own, size = self._tenancies[sequence], self._size
        before, own.position = own.position, sequence.cached
        if own.checkpoint is not None:
            self.pool.give_back([own.checkpoint])
            own.checkpoint = None
        if not self.pool.most_idle:
            return
        passed = list(islice(own.keys, own.position // size - before // size))
        # After a chunk of prefill the slot is good only at its end, but otherwise at each accepted draft too.
        if passed and (before >= sequence.prefill_length or not own.position % size):
            self._leave_checkpoint(own, passed[-1])

    def release(self, sequence: Sequence) -> None:
        self.pool.give_back(_held(self._tenancies.pop(sequence)))

    def forget_prefixes(self) -> None:
        self.pool.forget()

    def check_integrity(self, sequences: Collection[Sequence]) -> None:
        require(self._tenancies.keys() == set(sequences), "just the running sequences hold state")
        self.pool.check_integrity(slot for each in self._tenancies.values() for slot in _held(each))
        for sequence, own in self._tenancies.items():
            require(own.position == sequence.cached, "a slot has followed every commit of its sequence")
            require(own.slot is not None and self.pool.is_private(own.slot), "a sequence's slot is private")
            if own.checkpoint is not None:
                keys = prefix_keys(sequence.request, own.has_drafter, self._size)
                last = list(islice(keys, own.position // self._size))[-1:]
                is_right = [self.pool.key_of(own.checkpoint)] == last
                require(is_right, "a checkpoint was published for the text of each of its readers")

    def _stops(self, sequence: Sequence, prefix: int) -> set[int]:
        if not self.pool.most_idle:
            return set()
        size, prompt = self._size, len(sequence.request.prompt)
        last, step = (prompt - HEADER_TOKENS) // size * size, _PAGES_BETWEEN_STOPS * size
        fork = self._seen(sequence, prompt - 1)
        return {last, *range(step, last, step), *[fork] * (fork > prefix + size)}

    def _leave_checkpoint(self, own: _Tenancy, key: bytes) -> None:
        """Unless running sequences need every slot."""
        if self.pool.has(key) or not self.pool.free:
            return
        if own.rolling:
            self.pool.withdraw(own.rolling)
        assert own.slot is not None
        self.pool.publish(own.slot, key, is_absorbed=True)
        own.checkpoint, own.slot = own.slot, self.pool.take()
        own.rolling = None if own.position in own.stops else key


def _held(own: _Tenancy) -> list[int]:
    return [each for each in (own.checkpoint, own.slot) if each is not None]
