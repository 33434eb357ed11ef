"""A job's updates as OpenAI's objects: one whole, or a stream of chunks."""

import time
import uuid
from collections import deque
from collections.abc import Iterator
from typing import Any

from specc.runtime.engine.request import TokenLogprobs
from specc.runtime.server.jobs import Job, Update
from specc.runtime.server.schema import StreamOptions
from specc.runtime.text.grammar import Vocabulary

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Reply:
    def __init__(self, job: Job, name: str, vocabulary: Vocabulary) -> None:
        self._job, self._vocabulary, count = job, vocabulary, len(job.generations)
        self._is_chat, self._options = bool(job.parsers), job.body.stream_options or StreamOptions()
        kind = ("chat.completion" + ".chunk" * job.body.stream) if self._is_chat else "text_completion"
        identity = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": name}
        self._tokens, self._offsets, self.unfinished = [0] * count, [0] * count, count
        self._finals: list[dict[str, Any]] = []
        self._unlisted = [deque[tuple[range, TokenLogprobs]]() for _ in range(count)]

    def take_updates(self) -> Iterator[dict[str, Any]]:
        """The chunks of a stream. With no stream, each choice has a single update, which `whole` gives."""
        while self._job.updates:
            update = self._job.updates.popleft()
            is_first, self._tokens[update.choice] = not self._tokens[update.choice], update.tokens
            choice = (
                self._chat_choice(update, is_first) if self._is_chat else self._text_choice(update, is_first)
            )
            self.unfinished -= update.result is not None
            if not self._job.body.stream:
                self._finals.append(choice)
            elif self._options.continuous_usage_stats:
                yield self._head | {"choices": [choice], "usage": self._usage()}
            else:
                yield self._head | {"choices": [choice]}
        if not self.unfinished and self._options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    def whole(self) -> dict[str, Any]:
        return self._head | {
            "choices": sorted(self._finals, key=lambda each: each["index"]),
            "usage": self._usage(),
        }

    def _usage(self) -> dict[str, Any]:
        job, written = self._job, sum(self._tokens)
        cached = sum(each.request.cached_tokens or 0 for each in job.generations[:: job.body.n])
        return {
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": written,
            "total_tokens": job.prompt_tokens + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _chat_choice(self, update: Update, is_first: bool) -> dict[str, Any]:
        parser, is_streamed = self._job.parsers[update.choice], self._job.body.stream
        first_call, parts = parser.calls, parser.push(update.text, is_last=update.result is not None)
        message: dict[str, Any] = {"role": "assistant"} if is_first else {}
        content, reasoning = (
            "".join(x for kind, x in parts if kind == each) for each in ("content", "reasoning")
        )
        if content or (is_first and (is_streamed or not parser.calls)):
            message["content"] = content
        elif not is_streamed:
            message["content"] = None
        if reasoning:  # clients know it by either name
            message["reasoning_content"] = message["reasoning"] = reasoning
        for index, function in enumerate((x for kind, x in parts if kind == "call"), first_call):
            call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call | {"index": index} if is_streamed else call)
        reason = update.result.finish_reason if update.result else None
        entries = [
            self._entry(each.token_id, each.logprob)
            | {"top_logprobs": [self._entry(*other) for other in each.top]}
            for each in self._shown(update)
        ]
        return {
            "index": update.choice,
            "delta" if is_streamed else "message": message,
            "logprobs": {"content": entries} if entries or update.logprobs else None,
            "finish_reason": "tool_calls" if reason == "stop" and parser.calls else reason,
        }

    def _shown(self, update: Update) -> Iterator[TokenLogprobs]:
        """Those of the tokens that begin to show in the content that is now sent."""
        parser, unlisted = self._job.parsers[update.choice], self._unlisted[update.choice]
        spans = self._job.generations[update.choice].spans[
            update.tokens - len(update.logprobs) : update.tokens
        ]
        unlisted += (each for each in zip(spans, update.logprobs, strict=True) if each[0])
        for content in parser.content_spans:
            while unlisted and unlisted[0][0].start < content.stop:
                span, logprobs = unlisted.popleft()
                if span.stop > content.start:
                    yield logprobs

    def _text_choice(self, update: Update, is_first: bool) -> dict[str, Any]:
        echo = self._job.echoes[update.choice] if is_first and self._job.echoes else ""
        return {
            "index": update.choice,
            "text": echo + update.text,
            "logprobs": self._columns(update.choice, update.logprobs) if update.logprobs else None,
            "finish_reason": update.result and update.result.finish_reason,
        }

    def _columns(self, choice: int, logprobs: list[TokenLogprobs]) -> dict[str, Any]:
        offsets = []
        for each in logprobs:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += sum(byte >> 6 != 2 for byte in self._vocabulary.bytes_of(each.token_id))
        return {
            "tokens": [self._spelling(each.token_id) for each in logprobs],
            "token_logprobs": [max(_LEAST_LOGPROB, each.logprob) for each in logprobs],
            "top_logprobs": [
                {
                    self._spelling(token): max(_LEAST_LOGPROB, logprob)
                    for token, logprob in (*each.top, (each.token_id, each.logprob))
                }
                for each in logprobs
            ],
            "text_offset": offsets,
        }

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        spelling, data = self._spelling(token), list(self._vocabulary.bytes_of(token))
        return {"token": spelling, "logprob": max(_LEAST_LOGPROB, logprob), "bytes": data}

    def _spelling(self, token: int) -> str:
        return self._vocabulary.bytes_of(token).decode(errors="backslashreplace")
