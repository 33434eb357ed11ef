"""Binding a port, and serving on it until a signal."""

import asyncio
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specc.runtime.errors import SpeccError
from specc.runtime.server.errors import EVENT_STREAM, ApiError
from specc.runtime.server.request_log import logged


def bind(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=2048)  # type: ignore[arg-type]
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise SpeccError(
            f"cannot listen on {host}:{port}: {cause}; choose another --host or --port"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def listen(
    app: ASGIApp,
    listener: socket.socket,
    drain_seconds: int,
    on_ready: Callable[[], None],
    failure: Callable[[], str | None] = lambda: None,
) -> None:
    """On SIGTERM or a failure it takes no more connections, and ends once open ones have their answers."""

    async def stop_if_failed() -> None:
        if failure():
            server.should_exit = True

    config = uvicorn.Config(
        logged(_with_last_word(app)),
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=drain_seconds,
        callback_notify=stop_if_failed,
        timeout_notify=0,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again after draining, and a clean end should have status 0.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    on_ready()
    server.run([listener])
    if cause := failure():
        raise SpeccError(f"the engine has stopped: {cause}")


def _with_last_word(app: ASGIApp) -> ASGIApp:
    """uvicorn cancels the requests that outlast the drain. Each then gets the protocol's error."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        last: Message = {}

        async def send_and_note(message: Message) -> None:
            nonlocal last
            await send(message)
            last = message

        try:
            await app(scope, receive, send_and_note)
        except asyncio.CancelledError:
            error = ApiError("the server is shutting down; send the request again", status=503)
            with suppress(TimeoutError, asyncio.CancelledError):
                async with asyncio.timeout(1):  # the client may not be reading
                    if not last:
                        await error.response(scope["path"])(scope, receive, send)
                    elif last.get("more_body") or EVENT_STREAM in last.get("headers", ()):
                        await send({"type": "http.response.body", "body": error.end_of_stream(scope["path"])})

    return answer
