"""Binding a port, and serving on it until a signal."""

import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from specc.runtime.errors import SpeccError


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


def listen(app: ASGIApp, listener: socket.socket, drain_seconds: int, on_ready: Callable[[], None]) -> None:
    """On SIGTERM it takes no more connections, and ends once those that are open have their answers."""
    config = uvicorn.Config(
        app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=drain_seconds
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again after draining, and a clean end should have status 0.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    on_ready()
    server.run([listener])
