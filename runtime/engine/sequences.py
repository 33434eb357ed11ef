"""A running request's place in the cache."""

from specc.runtime.engine.pages import Pages, page_key
from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import Rounds
from specc.runtime.speculation.backoff import Account
from specc.runtime.speculation.drafts import Drafts


class Sequence:
    """It reads the prompt, and any output from before a pre-emption. Then its newest token is the anchor."""

    def __init__(
        self, request: Request, pool: Pages, rounds: Rounds, account: Account, has_drafter: bool
    ) -> None:
        self.request, self._pool, self._rounds = request, pool, rounds
        self.to_read = len(request.prompt) + len(request.token_ids)
        self.pages: list[int] = []
        self.cached = self.absorbed = self._published = 0
        self.drafts, self.account, self.has_drafter = Drafts(), account, has_drafter
        # A drafter that reads the target's states cannot catch up, so it needs pages that it has absorbed.
        self._needs_absorbed = rounds.drafter.reads_states and has_drafter
        # Plain requests leave the drafter's entries out, so their pages would cost others acceptance.
        self._key = bytes([has_drafter])

    @property
    def is_decoding(self) -> bool:
        return self.cached >= self.to_read

    def take_cached_prefix(self) -> None:
        size = self._rounds.page_size
        while self.cached + size < self.to_read and (found := self._pool.share(key := self._next_key())):
            self.pages.append(found[0])
            self.absorbed += size * (found[1] and self.absorbed == self.cached)
            self._key, self._published, self.cached = key, self._published + size, self.cached + size

    def missing_pages(self, rows: int) -> int:
        """For that many more rows, and a block of drafts after them."""
        rounds, request = self._rounds, self.request
        positions = min(self.cached + rows, len(request.prompt) + request.max_tokens) + rounds.max_drafts + 1
        return -(-positions // rounds.page_size) - len(self.pages)

    def grow(self, rows: int) -> None:
        for _ in range(self.missing_pages(rows)):
            self.pages.append(self._pool.take())

    def publish(self) -> None:
        size, end = (
            self._rounds.page_size,
            min(self.cached, self.absorbed if self._needs_absorbed else self.cached),
        )
        while self._published + size <= end:
            self._key, page = self._next_key(), self.pages[self._published // size]
            self._published += size
            self._pool.publish(page, self._key, self.absorbed >= self._published)

    def _next_key(self) -> bytes:
        return page_key(self._key, self.request.text(self._published, self._rounds.page_size + 1))
