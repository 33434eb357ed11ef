"""From a request's body to the generations that answer it."""

import asyncio
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from specc.runtime.engine.generation import Generation
from specc.runtime.engine.request import FinishReason, TokenLogprobs
from specc.runtime.errors import SpeccError
from specc.runtime.options import Options, parse_options
from specc.runtime.result import Result
from specc.runtime.server import formats
from specc.runtime.server.errors import ApiError
from specc.runtime.server.schema import MAX_SEQUENCES, Chat, Common, Completion, Shared, Tool
from specc.runtime.text.grammar import Constraint, Vocabulary
from specc.runtime.text.parsing import MARKERS, THINK_END, THINK_START, Parser, prompt_ending
from specc.runtime.text.prompt_encoder import PromptEncoder, as_batch

_COMPLETION_TOKENS = 16  # OpenAI's default


class Update(NamedTuple):
    choice: int
    text: str
    logprobs: list[TokenLogprobs]
    tokens: int  # so far
    result: Result | None


@dataclass(eq=False)
class Job:
    """The scheduler calls `read` or `fail`, and the request's task waits for the news."""

    body: Common
    generations: list[Generation]
    prompt_tokens: int
    parsers: list[Parser] = field(default_factory=list)  # in a chat
    echoes: list[str] = field(default_factory=list)
    updates: deque[Update] = field(default_factory=deque)
    error: ApiError | None = None
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    _sent: dict[int, tuple[int, int]] = field(default_factory=dict)  # each choice's pieces and tokens

    def read(self, choice: int, tokens: int, finish_reason: FinishReason | None) -> Result | None:
        """As `Generation.read`. With no stream, only the last call makes an update."""
        generation, (pieces, first) = self.generations[choice], self._sent.get(choice, (0, 0))
        generation.read(tokens, finish_reason)
        if generation.result or (self.body.stream and len(generation.pieces) > pieces):
            text, count = "".join(generation.pieces[pieces:]), generation.count
            logprobs = generation.request.logprobs[first:count]
            self.updates.append(Update(choice, text, logprobs, count, generation.result))
            self._sent[choice] = len(generation.pieces), count
            self.has_news.set()
        return generation.result

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self.has_news.set()


class JobMaker:
    def __init__(self, encoder: PromptEncoder, tool_format: str | None, draft_tokens: int | str) -> None:
        self._encoder, self._draft_tokens = encoder, draft_tokens
        parse_options({"draft_tokens": draft_tokens}, encoder.limits)
        self._template = encoder.template.source if encoder.template else ""
        self._tool_format = tool_format or formats.tool_format_of(self._template)
        self._chat_tokenizer = encoder.tokenizer and encoder.tokenizer.showing(MARKERS)
        self.vocabulary = Vocabulary(encoder.tokenizer, encoder.limits)

    def chat(self, body: Chat) -> Job:
        if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ; give one of them", "max_tokens")
        messages, variables = formats.conversation(body, self._template)
        asked = [
            body.max_completion_tokens,
            body.max_tokens,
            max(self._encoder.limits.context, body.min_tokens or 0),
        ]
        own = {
            "logprobs": body.logprobs,
            "top_logprobs": body.top_logprobs,
            "chat_template_kwargs": variables,
            "parse_special_tokens": body.parse_special_tokens,
        }
        options = self._options(body, next(each for each in asked if each is not None), own)
        prompt = self._encoder.encode(messages, options)
        assert self._chat_tokenizer
        ending = prompt_ending(self._chat_tokenizer, prompt)
        job = Job(body, self._generations(body, [prompt], options), len(prompt))
        is_reasoning, may_reason = ending.endswith(THINK_START), not ending.endswith((THINK_START, THINK_END))
        self._constrain(job, is_reasoning, may_reason and THINK_START in self._template)
        names = {each.name for each in formats.offered(body)}
        job.parsers = [Parser(is_reasoning, names, self._tool_format) for _ in job.generations]
        return job

    def completion(self, body: Completion) -> Job:
        if body.echo and body.logprobs is not None:
            raise ApiError("a prompt has no logprobs here; leave echo or logprobs out", "echo")
        most = max(_COMPLETION_TOKENS, body.min_tokens or 0) if body.max_tokens is None else body.max_tokens
        options = self._options(body, most, {"raw": True, "top_logprobs": body.logprobs})
        given = as_batch(body.prompt) or [body.prompt]
        if len(given) * body.n > MAX_SEQUENCES:
            raise ApiError(f"the prompts times n are over {MAX_SEQUENCES}; send several requests", "prompt")
        prompts = [self._encoder.encode(each, options) for each in given]
        job = Job(body, self._generations(body, prompts, options), sum(map(len, prompts)))
        self._constrain(job, False, False)
        if body.echo:
            job.echoes = [self._text(each) for each in given for _ in range(body.n)]
        return job

    def _text(self, prompt: Any) -> str:
        if isinstance(prompt, str):
            return prompt
        tokenizer = self._encoder.tokenizer
        return tokenizer.decode(prompt) if tokenizer else "".join(f"{each}," for each in prompt)

    def _options(self, body: Common, max_tokens: int, own: dict[str, Any]) -> Options:
        if body.stream_options and not body.stream:
            raise ApiError("stream_options needs stream to be true", "stream_options")
        given = {name: getattr(body, name) for name in Shared.model_fields} | own
        given |= {
            "max_tokens": max_tokens,
            "top_k": max(body.top_k or 0, 0),
            "seed": body.seed and body.seed % 2**64,
        }
        if body.draft_tokens is None:
            given["draft_tokens"] = self._draft_tokens
        return parse_options(given, self._encoder.limits)

    def _generations(self, body: Common, prompts: list[list[int]], options: Options) -> list[Generation]:
        tokenizer, generations = (
            self._chat_tokenizer if isinstance(body, Chat) else self._encoder.tokenizer,
            [],
        )
        for prompt in prompts:
            for choice in range(body.n):
                request = options.request(prompt, self._encoder.limits.context)
                request.sampling = replace(request.sampling, choice=choice)
                generations.append(Generation(request, tokenizer, options, isinstance(body, Chat)))
                generations[-1].is_streamed = body.stream
        return generations

    def _constrain(self, job: Job, is_reasoning: bool, may_reason: bool) -> None:
        body, answer = job.body, formats.json_rule(job.body.response_format)
        chat = body if isinstance(body, Chat) else None
        lark, awaited = formats.lark(self.vocabulary, answer, chat, self._tool_format)
        if not lark:
            return
        must_call = chat and (chat.tool_choice == "required" or isinstance(chat.tool_choice, Tool))
        param = "response_format" if answer and not must_call else "tools"
        if body.ignore_eos or body.min_tokens:
            raise ApiError(
                f"with {param} the grammar ends the output; leave ignore_eos and min_tokens out", param
            )
        try:
            scout, *matchers = self.vocabulary.matchers(lark, param, 1 + len(job.generations))
        except SpeccError as error:
            raise ApiError(str(error), param) from error
        opening = self.vocabulary.id_of(THINK_START) if may_reason else None
        for generation, matcher in zip(job.generations, matchers, strict=True):
            markers = [THINK_END] * is_reasoning + awaited
            generation.request.grammar = Constraint(
                self.vocabulary, matcher, scout, markers, THINK_END, opening
            )
