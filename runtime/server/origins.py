"""Which web pages may call the server. Other clients send no `Origin`, and are not affected."""

import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from specc.runtime.errors import SpeccError
from specc.runtime.server.errors import ApiError

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(?P<host>\[(?P<v6>[^\]]+)\](:\d+)?|(?P<name>[^/:*\s]+)(:\d+)?)")


def checked_origins(given: Sequence[str]) -> list[str]:
    origins = [each.lower().removesuffix("/") for each in given]
    for each in origins:
        if each != "*" and not _ORIGIN.fullmatch(each):
            raise SpeccError(f"--cors-origin must look like http://localhost:3000, or be *, not {each!r}")
    return origins


def only_for(origins: Sequence[str], app: ASGIApp, has_key: bool) -> ASGIApp:
    """CORS only keeps a page from reading an answer, so the requests of other pages are refused as well."""
    app = CORSMiddleware(app, origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is None or {"*", origin} & set(origins) or _is_own(origin, headers.get("host"), has_key):
            return await app(scope, receive, send)
        error = ApiError(
            f"pages at {origin} may not call this server; allow them with --cors-origin", None, 403
        )
        await error.response(scope["path"])(scope, receive, send)

    return guarded


def _is_own(origin: str, host: str | None, has_key: bool) -> bool:
    """Anyone can point a name of their own at this address, so a name proves nothing without the key."""
    if not (parts := _ORIGIN.fullmatch(origin)) or parts["host"] != host:
        return False
    try:
        return (
            has_key
            or parts["name"] == "localhost"
            or bool(ipaddress.ip_address(parts["v6"] or parts["name"]))
        )
    except ValueError:
        return False
