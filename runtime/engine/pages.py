"""A pool's pages or slots: which are free, which are shared, and which hold a prefix that may come again."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from specc.runtime.engine.state import require


class PagePool:
    """The lowest go out first, so memory that has never been needed is never touched.

    A published page that nobody holds is idle. It counts as free, and the oldest is given up first.
    """

    def __init__(self, total: int, most_idle: int = 0) -> None:
        self.total, self.most_idle, self._never_used = total, most_idle, 0
        self._returned: list[int] = []
        self._holders, self._idle = Counter[int](), OrderedDict[int, None]()
        self._published: dict[bytes, tuple[int, bool]] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.total - len(self._holders)

    def take(self) -> int:
        if not self._returned and self._never_used == self.total:
            self._forget_oldest()
        if self._returned:
            page = heapq.heappop(self._returned)
        else:
            page, self._never_used = self._never_used, self._never_used + 1
        self._holders[page] = 1
        return page

    def give_back(self, pages: Sequence[int], evict_first: bool = False) -> None:
        for page in reversed(pages):  # a prefix outlasts what follows it
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._keys:
                    self._idle[page] = None
                    self._idle.move_to_end(page, last=not evict_first)
                else:
                    heapq.heappush(self._returned, page)
        while len(self._idle) > self.most_idle:
            self._forget_oldest()

    def publish(self, page: int, key: bytes, is_absorbed: bool) -> None:
        """`is_absorbed` says that the drafter's entries are there too."""
        if key not in self._published:
            self._published[key], self._keys[page] = (page, is_absorbed), key

    def has(self, key: bytes) -> bool:
        return key in self._published

    def share(self, key: bytes) -> tuple[int, bool]:
        """Holds a published page. Also returns whether the drafter's entries are there."""
        page, is_absorbed = self._published[key]
        self._idle.pop(page, None)
        self._holders[page] += 1
        return page, is_absorbed

    def withdraw(self, key: bytes) -> None:
        """Frees what was published under the key, if that is idle."""
        if key in self._published and (page := self._published[key][0]) in self._idle:
            self._idle.move_to_end(page, last=False)
            self._forget_oldest()

    def key_of(self, page: int) -> bytes | None:
        return self._keys.get(page)

    def is_private(self, page: int) -> bool:
        return self._holders[page] == 1 and page not in self._keys

    def forget(self) -> None:
        while self._idle:
            self._forget_oldest()

    def check_integrity(self, held: Iterable[int]) -> None:
        """`held` has each page once for each of its holders."""
        require(Counter(held) == self._holders, "each page counts its holders")
        used = sorted([*self._holders, *self._idle, *self._returned])
        require(used == list(range(self._never_used)), "each page is either held, idle or free")
        require(self._never_used <= self.total and len(self._idle) <= self.most_idle, "the limits are kept")
        require(
            self._keys.keys() - self._holders.keys() == self._idle.keys(), "idle means published and not held"
        )
        by_page = {page: key for key, (page, _) in self._published.items()}
        require(by_page == self._keys and len(by_page) == len(self._published), "pages and keys pair off")

    def _forget_oldest(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._published[self._keys.pop(page)]
        heapq.heappush(self._returned, page)
