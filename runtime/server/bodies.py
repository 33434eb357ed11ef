"""Reading a request's JSON within limits, and checking who sent it."""

import asyncio
import json
import secrets
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from itertools import accumulate
from typing import Any, NoReturn, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request

from specc.runtime.errors import SpeccError
from specc.runtime.server.errors import ApiError, queue_full

MAX_BODY_BYTES = 4 << 20
MAX_NESTING = 64
MAX_BRACKETS_AND_KEYS = 1 << 18
MAX_ARRAY_LENGTH = 1 << 18  # or the context, if that is longer
_SECONDS_TO_SEND = 60
SMALL_BODY_BYTES = 128 << 10
_MOST_HELD_BYTES = 256 << 20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{}:,"))
_DEPTH_CHANGE = dict(zip(b"[]{}:", (1, -1, 1, -1, 0), strict=True))

_Parsed = TypeVar("_Parsed")


def authorise(request: Request, key: str | None) -> None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    given = token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
    if key and not any(secrets.compare_digest(each.encode("latin-1"), key.encode()) for each in given):
        message = "the API key is missing or wrong; send it as a bearer token, or as x-api-key"
        raise ApiError(message, None, 401, "invalid_api_key")


class BodyReader:
    """Large bodies share a budget of memory and are parsed in turn. Small ones never wait for them."""

    def __init__(self) -> None:
        self._held, self._turn = 0, asyncio.Lock()

    async def read(self, request: Request, parse: Callable[[bytearray], _Parsed]) -> _Parsed:
        """`parse` runs on another thread."""
        body = bytearray()
        try:
            await self._receive(request, body)
            async with self._turn if len(body) > SMALL_BODY_BYTES else nullcontext():
                return await run_in_threadpool(parse, body)
        except SpeccError as error:
            # Its frames hold the parsed body, in a cycle that only the garbage collector would free.
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            self._held -= len(body)
            body.clear()

    async def _receive(self, request: Request, body: bytearray) -> None:
        _require_small_body(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(_SECONDS_TO_SEND):
                async for chunk in request.stream():
                    body += chunk
                    self._held += len(chunk)
                    _require_small_body(len(body))
                    if len(body) > SMALL_BODY_BYTES and self._held > _MOST_HELD_BYTES:
                        raise queue_full()
        except (TimeoutError, ClientDisconnect):
            raise ApiError(
                f"the body did not arrive within {_SECONDS_TO_SEND} s; send it again", status=408
            ) from None


def _require_small_body(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(f"the body is over {MAX_BODY_BYTES >> 20} MiB; send less", status=413)


def parse_json(text: bytes | bytearray | str, what: str = "the body", context: int = 0) -> Any:
    try:
        if not isinstance(text, str):
            text = text.decode(json.detect_encoding(text), "surrogatepass")
        require_simple(text, what, context)
        return json.loads(text, parse_constant=_refuse_constant)
    except ValueError as error:
        raise ApiError(f"{what} is not JSON: {error}") from None


def require_simple(text: str, what: str, context: int = 0) -> None:
    """Checked before parsing, which holds the GIL and takes long over many values."""
    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    structure = outside_strings.encode(errors="replace").translate(None, _NOT_STRUCTURE)
    if b"," * (longest := max(MAX_ARRAY_LENGTH, context)) in structure:
        code = "context_length_exceeded" if context else None
        raise ApiError(
            f"{what} has an array that is too long, of over {longest} values; shorten it", code=code
        )
    structure = structure.translate(None, b",")
    if len(structure) > MAX_BRACKETS_AND_KEYS:
        raise ApiError(f"{what} has over {MAX_BRACKETS_AND_KEYS} brackets and keys; send fewer")
    if max(accumulate(map(_DEPTH_CHANGE.__getitem__, structure)), default=0) > MAX_NESTING:
        raise ApiError(f"{what} is nested over {MAX_NESTING} deep; flatten it")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")
