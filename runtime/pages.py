"""Which pages of the pool are free."""

import heapq
from collections.abc import Iterable


class Pages:
    """The lowest go out first, so memory that has never been needed is never touched."""

    def __init__(self, total: int) -> None:
        self._total, self._never_used = total, 0
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self._total - self._never_used + len(self._returned)

    def take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        if self._never_used == self._total:
            raise RuntimeError("a page was taken that had not been reserved")
        self._never_used += 1
        return self._never_used - 1

    def give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            heapq.heappush(self._returned, page)
