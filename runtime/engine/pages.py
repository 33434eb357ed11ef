"""The pool's pages: which are free, which are shared, and which hold a prefix that may come again."""

import hashlib
import heapq
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence


def page_key(before: bytes, tokens: Sequence[int]) -> bytes:
    """Of a page's tokens and the one after them, on which an EAGLE's last entry depends."""
    return hashlib.blake2b(before + array("i", tokens).tobytes(), digest_size=16).digest()


class Pages:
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

    def give_back(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix outlasts what follows it
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    heapq.heappush(self._returned, page)
        while len(self._idle) > self.most_idle:
            self._forget_oldest()

    def publish(self, page: int, key: bytes, is_absorbed: bool) -> None:
        """`is_absorbed` says that the drafter's entries are there too."""
        if key not in self._published:
            self._published[key], self._keys[page] = (page, is_absorbed), key

    def share(self, key: bytes) -> tuple[int, bool] | None:
        if found := self._published.get(key):
            self._idle.pop(found[0], None)
            self._holders[found[0]] += 1
        return found

    def forget(self) -> None:
        while self._idle:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._published[self._keys.pop(page)]
        heapq.heappush(self._returned, page)
