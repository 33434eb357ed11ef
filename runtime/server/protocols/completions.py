"""OpenAI's /v1/completions."""

from typing import Any, Literal

from pydantic import Field

from specc.runtime.engine.request import Request, TokenLogprobs
from specc.runtime.server.errors import ApiError
from specc.runtime.server.jobs import Job, Query, Update
from specc.runtime.server.protocols.choices import ChoicesReply, WithChoices
from specc.runtime.server.protocols.logprobs import LEAST_LOGPROB
from specc.runtime.server.replies import Reply
from specc.runtime.server.schema import refused
from specc.runtime.text.prompt_encoder import as_batch

MAX_SEQUENCES = 128  # prompts times choices
_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class Completion(WithChoices):
    REFUSED = {**WithChoices.REFUSED, **refused("add_special_tokens", True)}  # noqa: RUF012
    prompt: Any
    logprobs: int | None = None
    prompt_logprobs: int | None = Field(None, ge=0)  # vLLM's
    echo: bool = False
    best_of: Literal[1] = 1

    def query(self) -> Query:
        prompts = as_batch(self.prompt) or [self.prompt]
        if len(prompts) * self.n > MAX_SEQUENCES:
            raise ApiError(f"the prompts times n are over {MAX_SEQUENCES}; send several requests", "prompt")
        most = max(_DEFAULT_MAX_TOKENS, self.min_tokens or 0) if self.max_tokens is None else self.max_tokens
        options = self.options(most, self.stop) | self.output_rule()
        options |= {"raw": True, "top_logprobs": self.logprobs, "prompt_logprobs": self._scored()}
        return Query(
            prompts, options, self.stream, self.n, echo=self.echo, wants_origins=self.return_speculation
        )

    def _scored(self) -> int | None:
        """How many of the likeliest tokens to keep for each of the prompt's, if it is scored at all."""
        asked = [self.prompt_logprobs]
        if self.echo:
            asked += [self.logprobs, 0 if self.max_tokens == 0 else None]
        return max((each for each in asked if each is not None), default=None)

    def reply(self, job: Job, name: str) -> Reply:
        return _CompletionReply(job, name, self)


class _CompletionReply(ChoicesReply):
    def __init__(self, job: Job, name: str, body: Completion) -> None:
        super().__init__(job, name, body, "text_completion", "cmpl-")
        self._offsets, self._body = [0] * self.unfinished, body

    def choice(self, update: Update) -> dict[str, Any]:
        job, body, request = self.job, self._body, self.job.generations[update.choice].request
        echo, columns = "", self._columns([], [])
        if update.is_first and job.echoes:
            echo = job.echoes[update.choice // job.query.n]
            self._offsets[update.choice] = len(echo)
            if body.logprobs is not None:
                columns = self._prompt_columns(request, echo)
        for name, more in self._columns(update.logprobs, self._advance(update)).items():
            columns[name] += more
        choice: dict[str, Any] = {
            "text": echo + update.text,
            "logprobs": columns if columns["tokens"] else None,
            "finish_reason": update.finish_reason,
        }
        if update.is_first and body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = [None, *map(self._by_id, request.prompt_logprobs)]
        return choice

    def _advance(self, update: Update) -> list[int]:
        """Where each of its tokens starts in the text."""
        offsets = []
        for each in update.logprobs:
            offsets.append(self._offsets[update.choice])
            self._offsets[update.choice] += _characters(self.job.vocabulary.bytes_of(each.token_id))
        return offsets

    def _prompt_columns(self, request: Request, echo: str) -> dict[str, list[Any]]:
        """The echo lacks what the tokenizer adds to a text: a BOS, or a space before it."""
        text, offsets, done = echo.encode(errors="replace"), [0], 0
        for data in map(self.job.vocabulary.bytes_of, request.prompt[:-1]):
            shown = next(each for each in (data, data.lstrip(b" "), b"") if text.startswith(each, done))
            offsets.append(offsets[-1] + _characters(shown))
            done += len(shown)
        first = {"tokens": self.spelling(request.prompt[0]), "text_offset": 0}
        rest = self._columns(request.prompt_logprobs, offsets[1:])
        return {name: [first.get(name), *column] for name, column in rest.items()}

    def _by_id(self, entry: TokenLogprobs) -> dict[int, dict[str, Any]]:
        """The prompt's token comes first. Its rank is known only if it is among the likeliest."""
        top = entry.top[: self._body.prompt_logprobs]
        ranks = {token: rank for rank, (token, _) in enumerate(top, 1)}
        return {
            token: {
                "logprob": max(LEAST_LOGPROB, logprob),
                "rank": ranks.get(token),
                "decoded_token": self.spelling(token),
            }
            for token, logprob in ((entry.token_id, entry.logprob), *top)
        }

    def _columns(self, logprobs: list[TokenLogprobs], offsets: list[int]) -> dict[str, list[Any]]:
        return {
            "tokens": [self.spelling(each.token_id) for each in logprobs],
            "token_logprobs": [max(LEAST_LOGPROB, each.logprob) for each in logprobs],
            "top_logprobs": [
                {
                    self.spelling(token): max(LEAST_LOGPROB, logprob)
                    for token, logprob in (*each.top[: self._body.logprobs], (each.token_id, each.logprob))
                }
                for each in logprobs
            ],
            "text_offset": offsets,
        }


def _characters(data: bytes) -> int:
    """Those that start in these bytes of UTF-8."""
    return sum(each >> 6 != 2 for each in data)
