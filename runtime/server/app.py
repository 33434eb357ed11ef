"""The routes."""

import asyncio
import json
import time
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from specc.runtime.artifact import Artifact
from specc.runtime.engine.engine import Engine
from specc.runtime.errors import OptionError, SpeccError
from specc.runtime.server.bodies import SMALL_BODY_BYTES, BodyReader, authorise, parse_json
from specc.runtime.server.errors import EVENT_STREAM, ApiError, event
from specc.runtime.server.jobs import JobMaker, Query
from specc.runtime.server.metrics import Metrics
from specc.runtime.server.protocols.base import Generating
from specc.runtime.server.protocols.chat import Chat
from specc.runtime.server.protocols.completions import Completion
from specc.runtime.server.protocols.messages import MessagesBody
from specc.runtime.server.protocols.responses import ResponsesBody
from specc.runtime.server.protocols.tokens import DetokenizeBody, TokenCounter, TokenizeBody
from specc.runtime.server.replies import Reply
from specc.runtime.server.request_log import FIGURES, figures_of
from specc.runtime.server.scheduler import Scheduler
from specc.runtime.server.schema import Body, UnknownKeys, validated
from specc.runtime.text.prompt_encoder import PromptEncoder, PromptTooLongError

_GRAMMAR_THREADS = 8  # of the pool's 40: a schema can take seconds, and other requests must not wait for it
_MAIN_ROUTES = "/v1/chat/completions, /v1/completions, /v1/responses or /v1/messages"
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; form-action 'none'; frame-ancestors 'none'"
)


@dataclass(frozen=True)
class ServerOptions:
    name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 256
    tool_format: str | None = None
    draft_tokens: int | str = "auto"
    other_names: tuple[str, ...] = ()
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)


class Server:
    def __init__(self, artifact: Artifact, engine: Engine, options: ServerOptions) -> None:
        encoder, self._options = PromptEncoder.of(artifact, engine.longest_text), options
        self.name, self._context = options.name or artifact.path.name, encoder.limits.context
        self._unlisted_name = None if options.name else artifact.metadata.target.name
        card = {"object": "model", "created": int(time.time()), "owned_by": "specc"}
        card |= {"max_model_len": self._context, "has_chat_template": encoder.template is not None}
        self._cards = {each: {"id": each} | card for each in (self.name, *options.other_names)}
        defaults = {**options.sampling_defaults, "draft_tokens": options.draft_tokens}
        self._maker = JobMaker(
            encoder, options.tool_format, defaults, artifact.metadata.drafter.kind != "ngram"
        )
        self._maker.log_notice()
        self._counter, self._unknown_keys = TokenCounter(encoder, options.tool_format), UnknownKeys()
        engine.know_costs()
        self._bodies, self._grammar_threads = BodyReader(), asyncio.Semaphore(_GRAMMAR_THREADS)
        self.metrics = Metrics(engine, self.name)
        self.scheduler = Scheduler(engine, self.metrics, options.max_queue)

        self.app = app = FastAPI(openapi_url=None)
        app.post("/v1/chat/completions")(self._generating(Chat))
        app.post("/v1/completions")(self._generating(Completion))
        app.post("/v1/responses")(self._generating(ResponsesBody))
        app.post("/v1/messages")(self._generating(MessagesBody))
        app.post("/v1/messages/count_tokens")(self._counting(MessagesBody, self._counter.count))
        app.post("/tokenize")(self._counting(TokenizeBody, self._counter.tokenize))
        app.post("/detokenize")(self._counting(DetokenizeBody, self._counter.detokenize))
        app.get("/")(page)
        app.get("/v1/models")(self._models)
        app.get("/v1/models/{name:path}")(self._model)
        app.get("/metrics")(self._scrape)
        app.get("/health")(self._health)
        for kind in (SpeccError, HTTPException, Exception):
            app.add_exception_handler(kind, _refusal)

    async def _models(self, request: Request) -> Response:
        authorise(request, self._options.api_key)
        return _json({"object": "list", "data": list(self._cards.values())})

    async def _model(self, request: Request, name: str) -> Response:
        authorise(request, self._options.api_key)
        return _json(self._cards[self._served(name)])

    async def _scrape(self, request: Request) -> Response:
        authorise(request, self._options.api_key)
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _health(self) -> Response:
        self.scheduler.require_working()
        return _json({"status": "ok"})

    def _counting(self, kind: type[Body], count: Callable[[Any], dict[str, Any]]) -> Callable[..., Any]:
        def respond(text: bytearray) -> Response:
            given = parse_json(text, context=self._context)
            is_chat = kind is TokenizeBody and isinstance(given, dict) and given.get("messages") is not None
            body = validated(Chat if is_chat else kind, given, self._unknown_keys)
            self._served(body.model)
            return _json(count(body))

        async def route(request: Request) -> Response:
            authorise(request, self._options.api_key)
            return await self._bodies.read(request, respond)

        return route

    def _generating(self, kind: type[Generating]) -> Callable[..., Any]:
        def make(body: Generating, query: Query) -> Reply:
            try:
                return body.reply(self._maker.job(query), self._served(body.model))
            except OptionError as error:
                raise ApiError(str(error), kind.KEYS.get(error.option, error.option)) from None

        def prepare(text: bytearray) -> Reply | tuple[Generating, Query]:
            body = validated(kind, parse_json(text, context=self._context), self._unknown_keys)
            self._served(body.model)
            query = body.query()
            # A large body is already waiting its turn, and has to keep it until it is tokenized.
            return (
                (body, query)
                if query.may_need_grammar and len(text) <= SMALL_BODY_BYTES
                else make(body, query)
            )

        async def route(request: Request) -> Response:
            authorise(request, self._options.api_key)
            self.scheduler.require_room(1)
            arrived, reply = time.monotonic(), await self._bodies.read(request, prepare)
            if isinstance(reply, tuple):
                async with self._grammar_threads:
                    reply = await run_in_threadpool(make, *reply)
            self.scheduler.submit(reply.job, arrived)
            return _Answer(reply, self.scheduler)

        return route

    def _served(self, name: str | None) -> str:
        """The name to answer under."""
        if name not in (None, self._unlisted_name, *self._cards):
            raise ApiError(f"the model here is {self.name}; ask for that", "model", 404, "model_not_found")
        return name if name in self._cards else self.name


class _Answer(Response):
    """Watches for a disconnect while it waits, streamed or not."""

    def __init__(self, reply: Reply, scheduler: Scheduler) -> None:
        super().__init__()
        self._job, self._reply, self._scheduler = reply.job, reply, scheduler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            respond = self._stream if self._job.query.stream else self._whole
            await until_disconnect(respond(scope, receive, send), receive)
        finally:
            self._scheduler.cancel(self._job)
            scope[FIGURES] = figures_of(self._job)

    async def _next_chunks(self) -> list[dict[str, Any]]:
        await self._job.has_news.wait()
        self._job.has_news.clear()
        return list(self._reply.take_updates())

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        while self._reply.unfinished and not self._job.error:
            await self._next_chunks()
        error, scope[FIGURES] = self._job.error, figures_of(self._job)
        await (error.response(scope["path"]) if error else _json(self._reply.whole()))(scope, receive, send)

    async def _stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [EVENT_STREAM, (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while self._reply.unfinished and not self._job.error:
            body = b"".join(map(event, await self._next_chunks()))
            await send({"type": "http.response.body", "body": body, "more_body": True})
        # An error may have overtaken the text before it.
        rest = b"".join(map(event, self._reply.take_updates()))
        error, scope[FIGURES] = self._job.error, figures_of(self._job)
        end = error.end_of_stream(scope["path"]) if error else self._reply.LAST_EVENT
        await send({"type": "http.response.body", "body": rest + end})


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


def page() -> Response:
    """It holds nothing of the model's, so it needs no key, and asks for one itself."""
    html = Path(__file__).with_name("page.html").read_bytes()
    return Response(html, headers={"Content-Security-Policy": _PAGE_POLICY}, media_type="text/html")


def _json(value: Any) -> Response:
    return Response(json.dumps(value), media_type="application/json")


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: POST to {_MAIN_ROUTES}", status=error.status_code)
    elif not isinstance(error, SpeccError):
        error = ApiError("the server failed; see its log", status=500)
    code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
    refusal = error if isinstance(error, ApiError) else ApiError(str(error), code=code)
    return refusal.response(request.scope["path"])
