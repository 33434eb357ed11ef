"""Several kinds of state as one, for a model whose layers differ."""

from collections.abc import Collection, Mapping

from specc.runtime.engine.blocks import Block
from specc.runtime.engine.full_pages import FullPages
from specc.runtime.engine.pages import PagePool
from specc.runtime.engine.recurrent_slots import RecurrentSlots
from specc.runtime.engine.rounds import Rounds
from specc.runtime.engine.sequences import Sequence
from specc.runtime.engine.state import StateCache
from specc.runtime.engine.window_pages import WindowPages

_LEAST_CHECKPOINTS, _LEAST_IDLE_WINDOWS = 4, 2


def state_for(rounds: Rounds, idle_pages: int) -> StateCache:
    """The kinds that the program has. Each may keep as many bytes of idle prefixes as `idle_pages` hold."""
    memory, size = rounds.memory, rounds.page_size
    pages = FullPages(PagePool(memory.pages, idle_pages), size, rounds.drafter.reads_states)
    kinds: list[StateCache] = [pages]
    if memory.slots:
        fitting = idle_pages * rounds.plan.page_bytes // rounds.plan.slot_bytes
        pool = PagePool(memory.slots - 1, idle_pages and max(fitting, _LEAST_CHECKPOINTS))  # less the spare
        kinds.append(RecurrentSlots(pool, size, pages.match))
    if memory.window_pages:
        fitting = idle_pages * rounds.plan.page_bytes // rounds.plan.window_page_bytes
        least = _LEAST_IDLE_WINDOWS * rounds.plan.window_pages_per_sequence
        pool = PagePool(memory.window_pages - 1, idle_pages and max(fitting, least))
        kinds.append(WindowPages(pool, rounds, pages.match))
    return CombinedState(*kinds) if len(kinds) > 1 else pages


class CombinedState:
    """A `StateCache`. A prefix is a hit only at a position where every kind has kept it."""

    def __init__(self, *kinds: StateCache) -> None:
        self.kinds = kinds

    @property
    def max_positions(self) -> int:
        return min(each.max_positions for each in self.kinds)

    @property
    def free_positions(self) -> int:
        return min(each.free_positions for each in self.kinds)

    def match(self, sequence: Sequence, limit: int) -> int:
        found = limit
        for each in self.kinds:
            found = each.match(sequence, found)
        return found if found in (0, limit) else self.match(sequence, found)

    def open(self, sequence: Sequence, prefix: int) -> int:
        return min([each.open(sequence, prefix) for each in self.kinds])

    def can_reserve(self, positions: Mapping[Sequence, int], with_headroom: bool = False) -> bool:
        return all(each.can_reserve(positions, with_headroom) for each in self.kinds)

    def reserve(self, sequence: Sequence, positions: int) -> None:
        for each in self.kinds:
            each.reserve(sequence, positions)

    def prefill_stop(self, sequence: Sequence) -> int:
        return min(each.prefill_stop(sequence) for each in self.kinds)

    def locate(self, sequence: Sequence, block: Block) -> None:
        for each in self.kinds:
            each.locate(sequence, block)

    def commit(self, sequence: Sequence) -> None:
        for each in self.kinds:
            each.commit(sequence)

    def release(self, sequence: Sequence) -> None:
        for each in self.kinds:
            each.release(sequence)

    def forget_prefixes(self) -> None:
        for each in self.kinds:
            each.forget_prefixes()

    def check_integrity(self, sequences: Collection[Sequence]) -> None:
        for each in self.kinds:
            each.check_integrity(sequences)
