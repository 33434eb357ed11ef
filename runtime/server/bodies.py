"""Reading a request's JSON within limits, and checking who sent it."""

import asyncio
import json
import secrets
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request

from specc.runtime.server.errors import ApiError

MAX_BODY_BYTES = 4 << 20
MAX_NESTING = 64
_SECONDS_TO_SEND = 60


def authorise(request: Request, key: str | None) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if key and not (
        scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), key.encode())
    ):
        raise ApiError(
            "the API key is missing or wrong; send it as a bearer token", None, 401, "invalid_api_key"
        )


async def read_body(request: Request) -> bytes:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    too_large = ApiError(f"the body is over {MAX_BODY_BYTES >> 20} MiB; send less", status=413)
    if declared > MAX_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(_SECONDS_TO_SEND):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(
            f"the body did not arrive within {_SECONDS_TO_SEND} s; send it again", status=408
        ) from None
    return bytes(body)


def parse_json(text: bytes | str, what: str = "the body") -> Any:
    too_deep = ApiError(f"{what} is nested over {MAX_NESTING} deep; flatten it")
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"{what} is not JSON: {error}") from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        groups = [
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        ]
        if not groups:
            return value
        level = [each for group in groups for each in group]
    raise too_deep


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")
