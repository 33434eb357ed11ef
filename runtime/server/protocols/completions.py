"""OpenAI's /v1/completions."""

from typing import Any, Literal

from specc.runtime.engine.request import TokenLogprobs
from specc.runtime.server.errors import ApiError
from specc.runtime.server.jobs import Job, Query, Update
from specc.runtime.server.protocols.choices import LEAST_LOGPROB, ChoicesReply, WithChoices
from specc.runtime.server.replies import Reply
from specc.runtime.server.schema import refused
from specc.runtime.text.prompt_encoder import as_batch

MAX_SEQUENCES = 128  # prompts times choices
_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class Completion(WithChoices):
    REFUSED = {**WithChoices.REFUSED, **refused("add_special_tokens", True)}  # noqa: RUF012
    prompt: Any
    logprobs: int | None = None
    echo: bool = False
    best_of: Literal[1] = 1

    def query(self) -> Query:
        if self.echo and self.logprobs is not None:
            raise ApiError("a prompt has no logprobs here; leave echo or logprobs out", "echo")
        prompts = as_batch(self.prompt) or [self.prompt]
        if len(prompts) * self.n > MAX_SEQUENCES:
            raise ApiError(f"the prompts times n are over {MAX_SEQUENCES}; send several requests", "prompt")
        most = max(_DEFAULT_MAX_TOKENS, self.min_tokens or 0) if self.max_tokens is None else self.max_tokens
        options = self.options(most, self.stop) | self.output_rule()
        options |= {"raw": True, "top_logprobs": self.logprobs}
        return Query(
            prompts, options, self.stream, self.n, echo=self.echo, wants_origins=self.return_speculation
        )

    def reply(self, job: Job, name: str) -> Reply:
        return _CompletionReply(job, name, self)


class _CompletionReply(ChoicesReply):
    def __init__(self, job: Job, name: str, body: Completion) -> None:
        super().__init__(job, name, body, "text_completion", "cmpl-")
        self._offsets = [0] * self.unfinished

    def choice(self, update: Update) -> dict[str, Any]:
        job = self.job
        echo = job.echoes[update.choice // job.query.n] if update.is_first and job.echoes else ""
        return {
            "text": echo + update.text,
            "logprobs": self._columns(update.choice, update.logprobs) if update.logprobs else None,
            "finish_reason": update.finish_reason,
        }

    def _columns(self, choice: int, logprobs: list[TokenLogprobs]) -> dict[str, Any]:
        offsets = []
        for each in logprobs:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += sum(x >> 6 != 2 for x in self.job.vocabulary.bytes_of(each.token_id))
        return {
            "tokens": [self.spelling(each.token_id) for each in logprobs],
            "token_logprobs": [max(LEAST_LOGPROB, each.logprob) for each in logprobs],
            "top_logprobs": [
                {
                    self.spelling(token): max(LEAST_LOGPROB, logprob)
                    for token, logprob in (*each.top, (each.token_id, each.logprob))
                }
                for each in logprobs
            ],
            "text_offset": offsets,
        }
