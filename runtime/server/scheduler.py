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
from specc.runtime.server.errors import ApiError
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
    """`submit` and `cancel` are for the event loop."""

    def __init__(self, engine: Engine, metrics: Metrics, max_queue: int) -> None:
        self._engine, self._metrics, self._max_queue = engine, metrics, max_queue
        self._orders = queue.SimpleQueue[tuple[Job, float] | None]()
        self._live: dict[Generation, _Choice] = {}
        self._submitted = self._ended = 0  # each is written by one thread
        self._loop: asyncio.AbstractEventLoop | None = None
        self.thread = threading.Thread(target=self._run, name="specc engine", daemon=True)
        self.thread.start()

    def require_room(self, sequences: int) -> None:
        """An idle server takes any one request."""
        held = self._submitted - self._ended
        if held and held + sequences > self._engine.rounds.max_sequences + self._max_queue:
            raise ApiError("the queue is full; try again shortly", status=429, code="rate_limit_exceeded")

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
        while self._take_orders():
            try:
                self._drop([each for each in self._live if each.abandoned], "abort")
                self._engine.step()
                self._wake(
                    {choice.job for each, choice in list(self._live.items()) if self._report(each, choice)}
                )
            except Exception:
                _LOG.exception("a round failed, and its requests with it")
                failed = [each for each in self._live if each.request in self._engine.running] or list(
                    self._live
                )
                jobs = {self._live[each].job for each in failed}
                for job in jobs:
                    job.error = ApiError("the engine failed; see the server's log", status=500)
                self._drop(failed, "error")
                self._wake(jobs)

    def _take_orders(self) -> bool:
        while not (self._live and self._orders.empty()):
            if (order := self._orders.get()) is None:
                return False
            job, arrived = order
            for number, generation in enumerate(job.generations):
                self._engine.submit(generation.request)
                generation.start_clock()
                self._live[generation] = _Choice(job, number, arrived)
        return True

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

    def _wake(self, jobs: set[Job]) -> None:
        if jobs and self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(_announce, jobs)


def _announce(jobs: Iterable[Job]) -> None:
    for job in jobs:
        job.has_news.set()
