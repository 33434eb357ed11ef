"""The log-probabilities of the tokens in a chat's content, as OpenAI lists them."""

from collections import deque
from typing import Any

from specc.runtime.engine.request import TokenLogprobs
from specc.runtime.server.jobs import Job, Update

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class ContentLogprobs:
    def __init__(self, job: Job, choice: int) -> None:
        self._vocabulary, self._generation, self._parser = (
            job.vocabulary,
            job.generations[choice],
            job.parsers[choice],
        )
        self._unlisted = deque[tuple[range, TokenLogprobs]]()

    def take(self, update: Update) -> list[dict[str, Any]]:
        """Those of the tokens that begin to show in the content which has just been parsed."""
        unlisted, shown = self._unlisted, []
        spans = self._generation.spans[update.tokens - len(update.logprobs) : update.tokens]
        unlisted += (each for each in zip(spans, update.logprobs, strict=True) if each[0])
        for content in self._parser.content_spans:
            while unlisted and unlisted[0][0].start < content.stop:
                span, own = unlisted.popleft()
                if span.stop > content.start:
                    top = [self._entry(*each) for each in own.top]
                    shown.append(self._entry(own.token_id, own.logprob) | {"top_logprobs": top})
        return shown

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._vocabulary.bytes_of(token)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(LEAST_LOGPROB, logprob), "bytes": list(data)}
