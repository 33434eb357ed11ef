"""Refusals, in the shape that the clients of each route read."""

import json
from typing import Any

from starlette.responses import Response

from specc.runtime.errors import SpeccError

EVENT_STREAM = b"content-type", b"text/event-stream"
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_OPENAI_TYPES = _TYPES | {500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 600


class ApiError(SpeccError):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.param, self.status, self.code = param and param[:_LONGEST_MESSAGE], status, code

    def response(self, path: str) -> Response:
        headers = _HEADERS.get(self.status)
        return Response(json.dumps(self._body(path)), self.status, headers, "application/json")

    def end_of_stream(self, path: str) -> bytes:
        body = self._body(path)
        if path == "/v1/responses":  # its clients look in one place or the other
            return event(body["error"] | body | {"type": "error"})
        return event(body) + b"data: [DONE]\n\n" * ("type" not in body)

    def _body(self, path: str) -> dict[str, Any]:
        if path.startswith("/v1/messages"):
            kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
            return {"type": "error", "error": {"type": kind, "message": str(self)}}
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def queue_full() -> ApiError:
    return ApiError("the queue is full; try again shortly", status=429, code="rate_limit_exceeded")


def event(data: dict[str, Any]) -> bytes:
    """A server-sent one, named after its type if it has one. It is ASCII, so no text can end its line."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()
