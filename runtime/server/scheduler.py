"""The thread that runs the engine. It deals in token ids, and never waits for a client."""

import asyncio
import logging
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from specc.runtime.engine.engine import Engine
from specc.runtime.engine.overlapped import OverlappedEngine
from specc.runtime.engine.request import FinishReason, Request
from specc.runtime.errors import SpeccError
from specc.runtime.server.errors import ApiError, queue_full
from specc.runtime.server.jobs import Job
from specc.runtime.server.metrics import Metrics

_LOG = logging.getLogger("specc")
_MOST_UNREAD = 64  # tokens whose text nobody waits for; reading many at once would stall the event loop
_GIL_TURN_SECONDS = 0.0002  # a GPU would otherwise idle for up to 5 ms while the event loop sends


@dataclass(eq=False)
class _Choice:
    job: Job
    number: int
    request: Request
    since: float  # its arrival, and then its latest token
    tokens: int = 0
    posted: int = 0
    is_closed: bool = False  # the one field that the event loop writes


class _Progress(NamedTuple):
    """As of a round's end. The request itself may be in the next round by the time that this is read."""

    choice: _Choice
    tokens: int
    finish_reason: FinishReason | None = None
    error: ApiError | None = None


class Scheduler:
    """`submit` and `cancel` are for the event loop. `failure` says why the engine has stopped for good.

    The event loop detokenizes and matches stop strings while the engine runs its next round. A GPU gets that
    round first, so that the two threads do not compete for the GIL while it is idle.
    """

    def __init__(self, engine: Engine, metrics: Metrics, max_queue: int) -> None:
        self._engine, self._metrics, self._max_queue = engine, metrics, max_queue
        self._orders = queue.SimpleQueue[list[_Choice] | None]()
        self._live: dict[Request, _Choice] = {}  # the engine's thread owns this,
        self._open: dict[Request, _Choice] = {}  # and the event loop this
        self._unread = deque[_Progress]()
        self._loop: asyncio.AbstractEventLoop | None = None
        self.failure: str | None = None
        self._has_news, self._overlaps = False, False
        if isinstance(engine, OverlappedEngine):
            engine.meanwhile, self._overlaps = self._report, True
            sys.setswitchinterval(_GIL_TURN_SECONDS)
        self.thread = threading.Thread(target=self._run, name="specc engine", daemon=True)
        self.thread.start()

    def require_working(self) -> None:
        if self.failure:
            raise _stopped()

    def require_room(self, sequences: int) -> None:
        """An idle server takes any one request."""
        self.require_working()
        if self._open and len(self._open) + sequences > self._engine.rounds.max_sequences + self._max_queue:
            raise queue_full()

    def submit(self, job: Job, arrived: float) -> None:
        self.require_room(len(job.generations))
        self._loop = asyncio.get_running_loop()
        choices = [_Choice(job, i, each.request, arrived) for i, each in enumerate(job.generations)]
        self._open |= {each.request: each for each in choices}
        self._orders.put(choices)

    def cancel(self, job: Job) -> None:
        for generation in job.generations:
            self._close(generation.request, "abort")

    def close(self) -> None:
        self._orders.put(None)
        self.thread.join()

    def _read(self) -> None:
        """On the event loop, but not in the request's task, which a slow reader can hold up.

        If the loop has fallen behind, several rounds' tokens make one chunk.
        """
        news = [self._unread.popleft() for _ in range(len(self._unread))]
        for choice, tokens, finish_reason, error in {each.choice: each for each in news}.values():
            if choice.is_closed:
                continue
            try:
                result = choice.job.read(choice.number, tokens, finish_reason)
            except BaseException:  # a panic in a Rust library is not an Exception
                _LOG.exception("reading an answer failed")
                result, error = None, ApiError("the server failed; see its log", status=500)
            if result:  # a stop string comes before any error
                self._close(choice.request, result.finish_reason)
            elif error:
                choice.job.fail(error)
                self._close(choice.request, "error")

    def _close(self, request: Request, reason: str) -> None:
        if choice := self._open.pop(request, None):
            choice.is_closed = True
            self._metrics.finished(reason)

    def _run(self) -> None:
        try:
            while self._take_orders():
                self._step()
        except BaseException as error:
            self.failure = str(error) if isinstance(error, SpeccError) else f"{error!r}; restart the server"
            self._fail(self._live.values(), _stopped())
            while order := self._orders.get():
                self._fail(order, _stopped())

    def _take_orders(self) -> bool:
        while not (self._live and self._orders.empty()):
            if (order := self._orders.get()) is None:
                return False
            self._live |= {each.request: each for each in order}
            try:
                for choice in order:
                    self._engine.submit(choice.request)
            except Exception as error:
                self._recover(order, error)
        return True

    def _step(self) -> None:
        try:
            self._drop([each for each in self._live.values() if each.is_closed])
            self._engine.step()
        except Exception as error:
            self._report()
            waiting, live = set(self._engine.waiting), list(self._live.values())
            self._recover([each for each in live if each.request not in waiting] or live, error)
        self._has_news = True
        if not (self._overlaps and self._engine.running):
            self._report()

    def _report(self) -> None:
        if not self._has_news:
            return
        self._has_news = False
        news = [each for each in map(self._progress, self._live.values()) if each]
        self._drop([each.choice for each in news if each.finish_reason or each.error])
        self._post(news)

    def _recover(self, failed: list[_Choice], error: Exception) -> None:
        """Fails these requests. Raises if the engine then cannot generate even one token."""
        trace = None if isinstance(error, SpeccError) else error
        _LOG.error("the engine failed %d sequence(s): %s", len(failed), error, exc_info=trace)
        for choice in failed:
            del self._live[choice.request]
        try:
            self._require_one_token()
        finally:
            self._fail(failed, ApiError("the engine failed; see the server's log", status=500))

    def _require_one_token(self) -> None:
        """From a clean state. The other requests step aside, as if pre-empted, so none can be the cause."""
        self._engine.reset()
        self._engine.submit(probe := Request([0], max_tokens=1, draft_tokens=0))
        self._engine.step()
        if not (probe.finish_reason or probe.error):
            raise SpeccError("it admits no more requests; restart the server")
        for request in self._live:
            self._engine.submit(request)

    def _progress(self, choice: _Choice) -> _Progress | None:
        request, tokens = choice.request, len(choice.request.token_ids)
        if request.error:
            return _Progress(choice, tokens, error=ApiError(request.error))
        if tokens == choice.tokens and not request.finish_reason:  # a prompt may be scored and not answered
            return None
        now = time.monotonic()
        (self._metrics.between_tokens if choice.tokens else self._metrics.first_token).observe(
            now - choice.since
        )
        if choice.job.first_token_seconds is None:
            choice.job.first_token_seconds = now - choice.since
        choice.tokens, choice.since = tokens, now
        is_awaited = request.finish_reason or choice.job.generations[choice.number].is_text_awaited
        if not is_awaited and tokens - choice.posted < _MOST_UNREAD:
            return None
        choice.posted = tokens
        return _Progress(choice, tokens, request.finish_reason)

    def _drop(self, choices: list[_Choice]) -> None:
        for choice in choices:
            self._engine.cancel(choice.request)
            del self._live[choice.request]

    def _fail(self, choices: Iterable[_Choice], error: ApiError) -> None:
        self._post([_Progress(each, each.tokens, error=error) for each in choices])

    def _post(self, news: list[_Progress]) -> None:
        if news and self._loop and not self._loop.is_closed():
            self._unread += news
            self._loop.call_soon_threadsafe(self._read)


def _stopped() -> ApiError:
    return ApiError("the engine has stopped; see the server's log", status=503)
