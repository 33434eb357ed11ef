"""The routes."""

import asyncio
import json
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from specc.runtime.artifact import Artifact
from specc.runtime.engine.engine import Engine
from specc.runtime.errors import SpeccError
from specc.runtime.server.bodies import SMALL_BODY_BYTES, BodyReader, authorise, parse_json
from specc.runtime.server.errors import EVENT_STREAM, ApiError, end_of_stream, event
from specc.runtime.server.formats import may_need_grammar
from specc.runtime.server.jobs import Job, JobMaker
from specc.runtime.server.metrics import Metrics
from specc.runtime.server.replies import Reply
from specc.runtime.server.scheduler import Scheduler
from specc.runtime.server.schema import Body, Chat, Completion, validated
from specc.runtime.text.prompt_encoder import PromptEncoder, PromptTooLongError

_GRAMMAR_THREADS = 8  # of the pool's 40: a schema can take seconds, and other requests must not wait for it


@dataclass(frozen=True)
class ServerOptions:
    name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 256
    tool_format: str | None = None
    draft_tokens: int | str = "auto"


class Server:
    def __init__(self, artifact: Artifact, engine: Engine, options: ServerOptions) -> None:
        encoder, self._options = PromptEncoder.of(artifact, engine.longest_text), options
        self._names = [options.name] if options.name else [artifact.path.name, artifact.metadata.target.name]
        self.name, self._maker = self._names[0], JobMaker(encoder, options.tool_format, options.draft_tokens)
        self._card = {"id": self.name, "object": "model", "created": int(time.time()), "owned_by": "specc"}
        self._card["max_model_len"] = self._context = encoder.limits.context
        engine.know_costs()
        self._bodies, self._grammar_threads = BodyReader(), asyncio.Semaphore(_GRAMMAR_THREADS)
        self.metrics = Metrics(engine, self.name)
        self.scheduler = Scheduler(engine, self.metrics, options.max_queue)

        self.app = app = FastAPI(openapi_url=None)
        app.post("/v1/chat/completions")(self._chat)
        app.post("/v1/completions")(self._completion)
        app.get("/v1/models")(self._models)
        app.get("/v1/models/{name:path}")(self._model)
        app.get("/metrics")(self._scrape)
        app.get("/health")(self._health)
        for kind in (SpeccError, HTTPException, Exception):
            app.add_exception_handler(kind, _refusal)

    async def _chat(self, request: Request) -> Response:
        return await self._answer(request, Chat, self._maker.chat)

    async def _completion(self, request: Request) -> Response:
        return await self._answer(request, Completion, self._maker.completion)

    async def _models(self, request: Request) -> Response:
        authorise(request, self._options.api_key)
        return _json({"object": "list", "data": [self._card]})

    async def _model(self, request: Request, name: str) -> Response:
        authorise(request, self._options.api_key)
        self._require_served(name)
        return _json(self._card)

    async def _scrape(self, request: Request) -> Response:
        authorise(request, self._options.api_key)
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _health(self) -> Response:
        self.scheduler.require_working()
        return _json({"status": "ok"})

    async def _answer(self, request: Request, kind: type[Body], make: Callable[[Body], Job]) -> Response:
        authorise(request, self._options.api_key)
        self.scheduler.require_room(1)
        arrived = time.monotonic()

        def prepare(text: bytearray) -> Job | Body:
            body = validated(kind, parse_json(text, context=self._context))
            self._require_served(body.model)
            # A large body is already waiting its turn, and has to keep it until it is tokenized.
            return body if may_need_grammar(body) and len(text) <= SMALL_BODY_BYTES else make(body)

        job = await self._bodies.read(request, prepare)
        if not isinstance(job, Job):
            async with self._grammar_threads:
                job = await run_in_threadpool(make, job)
        self.scheduler.submit(job, arrived)
        return _Answer(job, Reply(job, self.name, self._maker.vocabulary), self.scheduler)

    def _require_served(self, name: str | None) -> None:
        if name not in (None, *self._names):
            raise ApiError(f"the model here is {self.name}; ask for that", "model", 404, "model_not_found")


class _Answer(Response):
    """Watches for a disconnect while it waits, streamed or not."""

    def __init__(self, job: Job, reply: Reply, scheduler: Scheduler) -> None:
        super().__init__()
        self._job, self._reply, self._scheduler = job, reply, scheduler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await until_disconnect(
                self._stream(send) if self._job.body.stream else self._whole(scope, receive, send), receive
            )
        finally:
            self._scheduler.cancel(self._job)

    async def _next_chunks(self) -> list[dict[str, Any]]:
        await self._job.has_news.wait()
        self._job.has_news.clear()
        return list(self._reply.take_updates())

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        while self._reply.unfinished and not self._job.error:
            await self._next_chunks()
        await (self._job.error.response() if self._job.error else _json(self._reply.whole()))(
            scope, receive, send
        )

    async def _stream(self, send: Send) -> None:
        headers = [EVENT_STREAM, (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while self._reply.unfinished and not self._job.error:
            body = b"".join(map(event, await self._next_chunks()))
            await send({"type": "http.response.body", "body": body, "more_body": True})
        # An error may have overtaken the text before it.
        rest = b"".join(map(event, self._reply.take_updates())) if self._reply.unfinished else b""
        await send({"type": "http.response.body", "body": rest + end_of_stream(self._job.error)})


async def until_disconnect(sending: Coroutine[Any, Any, None], receive: Receive) -> None:
    """The request's body must have been read."""
    tasks = asyncio.ensure_future(sending), asyncio.ensure_future(receive())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if tasks[0].done():
            tasks[0].result()
    finally:
        for task in tasks:
            task.cancel()


def _json(value: Any) -> Response:
    return Response(json.dumps(value), media_type="application/json")


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            f"{error.detail}: POST to /v1/chat/completions or /v1/completions", status=error.status_code
        )
    elif not isinstance(error, SpeccError):
        error = ApiError("the server failed; see its log", status=500)
    code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
    return (error if isinstance(error, ApiError) else ApiError(str(error), code=code)).response()
