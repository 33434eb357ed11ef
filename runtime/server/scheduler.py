"""The thread that runs the engine. It never waits for a client."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass

from specc.runtime.engine.engine import Engine
from specc.runtime.engine.generation import Generation
from specc.runtime.engine.request import Request
from specc.runtime.errors import SpeccError
from specc.runtime.server.errors import ApiError, queue_full
from specc.runtime.server.jobs import Job, Update
from specc.runtime.server.metrics import Metrics

_LOG = logging.getLogger("specc")


@dataclass
class _Choice:
    job: Job
    number: int
    since: float  # its arrival, and then its latest token
    tokens: int = 0
    reported: int = 0


class Scheduler:
    """`submit` and `cancel` are for the event loop. `failure` says why the engine has stopped for good."""

    def __init__(self, engine: Engine, metrics: Metrics, max_queue: int) -> None:
        self._engine, self._metrics, self._max_queue = engine, metrics, max_queue
        self._orders = queue.SimpleQueue[tuple[Job, float] | None]()
        self._live: dict[Generation, _Choice] = {}
        self._submitted = self._ended = 0  # each is written by one thread
        self._loop: asyncio.AbstractEventLoop | None = None
        self.failure: str | None = None
        self.thread = threading.Thread(target=self._run, name="specc engine", daemon=True)
        self.thread.start()

    def require_working(self) -> None:
        if self.failure:
            raise _stopped()

    def require_room(self, sequences: int) -> None:
        """An idle server takes any one request."""
        self.require_working()
        held = self._submitted - self._ended
        if held and held + sequences > self._engine.rounds.max_sequences + self._max_queue:
            raise queue_full()

    def submit(self, job: Job, arrived: float) -> None:
        self.require_room(len(job.generations))
        self._loop = asyncio.get_running_loop()
        self._submitted += len(job.generations)
        self._orders.put((job, arrived))

    def cancel(self, job: Job) -> None:
        for generation in job.generations:
            generation.abandoned = True

    def close(self) -> None:
        self._orders.put(None)
        self.thread.join()

    def _run(self) -> None:
        try:
            while self._take_orders():
                self._step()
        except BaseException as error:  # a panic in a Rust library is not an Exception
            self.failure = str(error) if isinstance(error, SpeccError) else f"{error!r}; restart the server"
            self._fail({choice.job for choice in self._live.values()}, _stopped())
            while order := self._orders.get():
                self._fail({order[0]}, _stopped())

    def _take_orders(self) -> bool:
        while not (self._live and self._orders.empty()):
            if (order := self._orders.get()) is None:
                return False
            job, arrived = order
            self._live |= {each: _Choice(job, number, arrived) for number, each in enumerate(job.generations)}
            try:
                for generation in job.generations:
                    self._engine.submit(generation.request)
                    generation.start_clock()
            except Exception as error:
                self._recover(job.generations, error)
        return True

    def _step(self) -> None:
        with_news: set[Job] = set()
        try:
            self._drop([each for each in self._live if each.abandoned], "abort")
            self._engine.step()
            for generation, choice in list(self._live.items()):
                if self._report(generation, choice):
                    with_news.add(choice.job)
        except Exception as error:
            waiting = set(self._engine.waiting)
            self._recover([x for x in self._live if x.request not in waiting] or list(self._live), error)
        finally:
            self._wake(with_news)

    def _recover(self, failed: list[Generation], error: Exception) -> None:
        """Fails these requests. Raises if the engine then cannot generate even one token."""
        trace = None if isinstance(error, SpeccError) else error
        _LOG.error("the engine failed %d sequence(s): %s", len(failed), error, exc_info=trace)
        jobs = {self._live[each].job for each in failed}
        try:
            self._drop(failed, "error")
            self._require_one_token()
        finally:
            self._fail(jobs, ApiError("the engine failed; see the server's log", status=500))

    def _require_one_token(self) -> None:
        """The other requests step aside, as if pre-empted, so that none of them can be the cause."""
        others = [each.request for each in self._live]
        for request in others:
            self._engine.cancel(request)
        self._engine.submit(probe := Request([0], max_tokens=1, draft_tokens=0))
        self._engine.step()
        if not (probe.finish_reason or probe.error):
            raise SpeccError("it admits no more requests; restart the server")
        for request in others:
            self._engine.submit(request)

    def _report(self, generation: Generation, choice: _Choice) -> bool:
        """Whether its job has news."""
        request, job = generation.request, choice.job
        if request.error:
            job.error = ApiError(request.error)
            self._drop([generation], "error")
            return True
        if len(request.token_ids) == choice.tokens:
            return False
        now = time.monotonic()
        (self._metrics.between_tokens if choice.tokens else self._metrics.first_token).observe(
            now - choice.since
        )
        choice.tokens, choice.since = len(request.token_ids), now
        generation.catch_up()
        if result := generation.result:
            self._drop([generation], result.finish_reason)
        elif not (generation.unread and job.body.stream):
            return False
        logprobs = request.logprobs[choice.reported : generation.count]
        job.updates.append(
            Update(choice.number, "".join(generation.unread), logprobs, generation.count, result)
        )
        choice.reported = generation.count
        generation.unread.clear()
        return True

    def _drop(self, generations: list[Generation], reason: str) -> None:
        for generation in generations:
            self._engine.cancel(generation.request)
            del self._live[generation]
            self._ended += 1
            self._metrics.finished(reason)

    def _fail(self, jobs: set[Job], error: ApiError) -> None:
        for job in jobs:
            job.error = job.error or error
        self._wake(jobs)

    def _wake(self, jobs: set[Job]) -> None:
        if jobs and self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(_announce, jobs)


def _stopped() -> ApiError:
    return ApiError("the engine has stopped; see the server's log", status=503)


def _announce(jobs: Iterable[Job]) -> None:
    for job in jobs:
        job.has_news.set()
