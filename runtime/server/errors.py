"""Refusals, in the shape that OpenAI's clients read."""

import json
from typing import Any

from starlette.responses import Response

from specc.runtime.errors import SpeccError

EVENT_STREAM = b"content-type", b"text/event-stream"
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 600


class ApiError(SpeccError):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.param, self.status, self.code = param and param[:_LONGEST_MESSAGE], status, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return Response(json.dumps(self.body()), self.status, _HEADERS.get(self.status), "application/json")


def queue_full() -> ApiError:
    return ApiError("the queue is full; try again shortly", status=429, code="rate_limit_exceeded")


def event(data: Any) -> bytes:
    """A server-sent one. It is ASCII, so no text can end its line."""
    return b"data: " + json.dumps(data, separators=(",", ":")).encode() + b"\n\n"


def end_of_stream(error: ApiError | None) -> bytes:
    return (event(error.body()) if error else b"") + b"data: [DONE]\n\n"
