"""A paged KV cache for sliding-window layers, which frees the pages that a sequence has left behind."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from specc.runtime.engine.blocks import SPARE_PAGE, Block
from specc.runtime.engine.pages import PagePool
from specc.runtime.engine.prefixes import HEADER_TOKENS, prefix_keys
from specc.runtime.engine.rounds import Rounds
from specc.runtime.engine.sequences import Sequence
from specc.runtime.engine.state import require

_FIRST_PAGE = SPARE_PAGE + 1  # of the pool, as the program counts them


@dataclass
class _Window:
    has_drafter: bool  # when it was opened
    keys: Iterator[bytes]  # of the pages after the published ones
    published: int  # pages
    first: int  # the entries of `table` before this one are no longer its own
    wanted_later: set[int]  # the entries that another request is likely to start from
    table: list[int] = field(default_factory=list)
    reserved: int = 0  # positions
    claim: int = 0  # the most pages that it will hold at once on its way there


class WindowPages:
    """A `StateCache`. No query sees a key `window` or more positions back. A prefix is a hit if the pages of
    its last window are kept.

    A long prompt takes its pages a chunk of `max_rows` at a time. So that none is missing then, the claims of
    all sequences fit in the pool, as if they shared no page. `seen` is as for `RecurrentSlots`.
    """

    max_positions = free_positions = sys.maxsize

    def __init__(self, pool: PagePool, rounds: Rounds, seen: Callable[[Sequence, int], int]) -> None:
        self.pool, self._seen, self._size, self._max_rows = pool, seen, rounds.page_size, rounds.max_rows
        self._window, self._most = rounds.plan.window, rounds.plan.window_pages_per_sequence
        self._holdings: dict[Sequence, _Window] = {}

    def match(self, sequence: Sequence, limit: int) -> int:
        longest = run_start = 0
        for end, key in enumerate(islice(self._keys(sequence, sequence.has_drafter), limit // self._size), 1):
            if not self.pool.has(key):
                run_start = end
            elif run_start <= self._first(end * self._size):
                longest = end
        return longest * self._size

    def open(self, sequence: Sequence, prefix: int) -> int:
        keys, first, end = (
            self._keys(sequence, sequence.has_drafter),
            self._first(prefix),
            prefix // self._size,
        )
        shared = [_FIRST_PAGE + self.pool.share(key)[0] for key in islice(keys, first, end)]
        prompt = len(sequence.request.prompt)
        fork = self._seen(sequence, prompt - 1)
        wanted = {
            *range(first, end),
            *range(self._first(fork), fork // self._size),
            *range(self._first(prompt - HEADER_TOKENS), prompt // self._size),
        }
        # A GPU reads a little before a window and gives that no weight, so it must find a written page.
        table = shared[:1] * first + shared
        self._holdings[sequence] = _Window(
            sequence.has_drafter, keys, end, first, wanted, table, prefix, len(shared)
        )
        return prefix

    def can_reserve(self, positions: Mapping[Sequence, int], with_headroom: bool = False) -> bool:
        headroom = (len(self._holdings) - len(positions)) * with_headroom  # a page for each
        growth = sum(self._claim(x, end) - self._holdings[x].claim for x, end in positions.items())
        if not (growth or with_headroom):
            return True
        return sum(each.claim for each in self._holdings.values()) + growth + headroom <= self.pool.total

    def reserve(self, sequence: Sequence, positions: int) -> None:
        own = self._holdings[sequence]
        own.reserved = max(own.reserved, positions)
        own.claim = self._claim(sequence, own.reserved)
        end = own.reserved if sequence.is_decoding else min(own.reserved, sequence.cached + self._max_rows)
        own.table += [_FIRST_PAGE + self.pool.take() for _ in range(len(own.table), self._pages(end))]

    def prefill_stop(self, sequence: Sequence) -> int:
        return sequence.prefill_length

    def locate(self, sequence: Sequence, block: Block) -> None:
        block.window_pages = self._holdings[sequence].table

    def commit(self, sequence: Sequence) -> None:
        own = self._holdings[sequence]
        while self.pool.most_idle and own.published < sequence.cached // self._size:
            self.pool.publish(own.table[own.published] - _FIRST_PAGE, next(own.keys), is_absorbed=True)
            own.published += 1
        while own.first < self._first(sequence.cached):
            # The others go first, or one long prompt would evict every prefix.
            self.pool.give_back([own.table[own.first] - _FIRST_PAGE], own.first not in own.wanted_later)
            own.first += 1
        self.reserve(sequence, own.reserved)

    def release(self, sequence: Sequence) -> None:
        self.pool.give_back(_held(self._holdings.pop(sequence)))

    def forget_prefixes(self) -> None:
        self.pool.forget()

    def check_integrity(self, sequences: Collection[Sequence]) -> None:
        holdings = self._holdings.values()
        require(self._holdings.keys() == set(sequences), "just the running sequences hold state")
        self.pool.check_integrity(page for each in holdings for page in _held(each))
        require(sum(each.claim for each in holdings) <= self.pool.total, "the claims fit in the pool")
        for sequence, own in self._holdings.items():
            pages, full = _held(own), sequence.cached // self._size - own.first
            require(
                own.first == self._first(sequence.cached), "a sequence's pages start where its window does"
            )
            require(
                self._pages(sequence.cached) <= len(own.table), "a sequence has pages for what it has cached"
            )
            require(len(pages) <= own.claim, "a sequence holds no more than its claim")
            require(all(map(self.pool.is_private, pages[full:])), "a page that may be written is private")
            keys = islice(self._keys(sequence, own.has_drafter), own.first, None)
            for page, key in zip(pages[:full], keys, strict=False):
                is_right = self.pool.is_private(page) or self.pool.key_of(page) == key
                require(is_right, "a shared page was published for the text of each of its holders")

    def _claim(self, sequence: Sequence, positions: int) -> int:
        own = self._holdings[sequence]
        pages = self._pages(max(positions, own.reserved)) - own.first
        return pages if sequence.is_decoding else min(pages, self._most)

    def _first(self, position: int) -> int:
        """The earliest page to keep: for the whole of that position's page, where a hit may start."""
        return max(position // self._size - self._pages(self._window), 0)

    def _pages(self, positions: int) -> int:
        return -(-positions // self._size)

    def _keys(self, sequence: Sequence, has_drafter: bool) -> Iterator[bytes]:
        return prefix_keys(sequence.request, has_drafter, self._size)


def _held(own: _Window) -> list[int]:
    return [each - _FIRST_PAGE for each in own.table[own.first :]]
