"""One line for each request, which never holds its text."""

import logging
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specc.runtime.server.jobs import Job

FIGURES = "specc.figures"  # the key in a request's scope under which its answer leaves `figures_of`
_POLLED = ("/health", "/metrics")
_CLIENT_LEFT = 499  # as in nginx


def figures_of(job: Job) -> str:
    tokens = later_tokens = rounds = 0
    for each in job.generations:
        count = each.count if each.result else len(each.request.token_ids)
        tokens, later_tokens = tokens + count, later_tokens + max(count - 1, 0)
        rounds += len(each.result.stats.rounds if each.result else each.request.verifications)
    figures = f" prompt_tokens={job.prompt_tokens} cached_tokens={job.cached_tokens} output_tokens={tokens}"
    if job.first_token_seconds is not None:
        figures += f" ttft={job.first_token_seconds:.3f}"
    if rounds:
        figures += f" tokens_per_round={later_tokens / rounds:.2f}"
    return figures + (f" error={job.error.status}" if job.error else "")


def logged(app: ASGIApp) -> ASGIApp:
    """To standard error."""
    log, handler = logging.Logger("specc.requests"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S"))
    log.addHandler(handler)

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        started, status, is_complete = time.monotonic(), 0, False

        async def send_and_note(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await app(scope, receive, send_and_note)
        finally:
            if status != 200 or scope["path"] not in _POLLED:
                request = f"{scope['method']} {quote(scope['path'][:100], errors='replace')}"
                status, seconds = status if is_complete else _CLIENT_LEFT, time.monotonic() - started
                log.info("%s status=%d seconds=%.3f%s", request, status, seconds, scope.get(FIGURES, ""))

    return answer
