"""A paged KV cache that keeps every position of a sequence, with prefix caching."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, takewhile

from specc.runtime.engine.blocks import Block
from specc.runtime.engine.pages import PagePool
from specc.runtime.engine.prefixes import prefix_keys
from specc.runtime.engine.sequences import Sequence
from specc.runtime.engine.state import require


@dataclass
class _Holding:
    has_drafter: bool  # when it was opened
    keys: Iterator[bytes]  # of the pages after the published ones
    pages: list[int] = field(default_factory=list)
    published: int = 0  # pages


class FullPages:
    """A `StateCache`. A page has both the target's and the drafter's entries."""

    def __init__(self, pool: PagePool, page_size: int, drafter_reads_states: bool) -> None:
        self.pool, self._size, self._drafter_reads_states = pool, page_size, drafter_reads_states
        self._holdings: dict[Sequence, _Holding] = {}

    @property
    def max_positions(self) -> int:
        return self.pool.total * self._size

    @property
    def free_positions(self) -> int:
        return self.pool.free * self._size

    def match(self, sequence: Sequence, limit: int) -> int:
        keys = islice(self._keys(sequence, sequence.has_drafter), limit // self._size)
        return self._size * len(list(takewhile(self.pool.has, keys)))

    def open(self, sequence: Sequence, prefix: int) -> int:
        keys, count = self._keys(sequence, sequence.has_drafter), prefix // self._size
        shared = [self.pool.share(key) for key in islice(keys, count)]
        self._holdings[sequence] = _Holding(sequence.has_drafter, keys, [page for page, _ in shared], count)
        return self._size * len(list(takewhile(bool, (is_absorbed for _, is_absorbed in shared))))

    def can_reserve(self, positions: Mapping[Sequence, int], with_headroom: bool = False) -> bool:
        headroom = (len(self._holdings) - len(positions)) * with_headroom  # a page for each
        return sum(map(self._missing, positions, positions.values())) + headroom <= self.pool.free

    def reserve(self, sequence: Sequence, positions: int) -> None:
        for _ in range(self._missing(sequence, positions)):
            self._holdings[sequence].pages.append(self.pool.take())

    def prefill_stop(self, sequence: Sequence) -> int:
        return sequence.prefill_length

    def locate(self, sequence: Sequence, block: Block) -> None:
        block.pages = self._holdings[sequence].pages

    def commit(self, sequence: Sequence) -> None:
        holding, end = self._holdings[sequence], sequence.cached
        # Such a drafter could not fill a page in later.
        if self._drafter_reads_states and holding.has_drafter:
            end = min(end, sequence.absorbed)
        while self.pool.most_idle and holding.published < end // self._size:
            page, holding.published = holding.pages[holding.published], holding.published + 1
            self.pool.publish(page, next(holding.keys), sequence.absorbed >= holding.published * self._size)

    def release(self, sequence: Sequence) -> None:
        self.pool.give_back(self._holdings.pop(sequence).pages)

    def forget_prefixes(self) -> None:
        self.pool.forget()

    def check_integrity(self, sequences: Collection[Sequence]) -> None:
        require(self._holdings.keys() == set(sequences), "just the running sequences hold state")
        self.pool.check_integrity(page for each in self._holdings.values() for page in each.pages)
        for sequence, holding in self._holdings.items():
            pages, full = holding.pages, sequence.cached // self._size
            require(len(pages) * self._size >= sequence.cached, "a sequence has pages for what it has cached")
            require(all(map(self.pool.is_private, pages[full:])), "a page that may be written is private")
            for page, key in zip(pages[:full], self._keys(sequence, holding.has_drafter), strict=False):
                is_right = self.pool.is_private(page) or self.pool.key_of(page) == key
                require(is_right, "a shared page was published for the text of each of its holders")

    def _missing(self, sequence: Sequence, positions: int) -> int:
        return max(-(-positions // self._size) - len(self._holdings[sequence].pages), 0)

    def _keys(self, sequence: Sequence, has_drafter: bool) -> Iterator[bytes]:
        return prefix_keys(sequence.request, has_drafter, self._size)
