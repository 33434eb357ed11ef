"""From what a request asks for, in any protocol, to the generations that answer it."""

import asyncio
import logging
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from specc.runtime.engine.generation import Generation
from specc.runtime.engine.request import FinishReason, TokenLogprobs
from specc.runtime.options import Options, parse_options
from specc.runtime.result import Result
from specc.runtime.server.bodies import parse_json, require_simple
from specc.runtime.server.errors import ApiError
from specc.runtime.server.token_origins import TokenOrigins
from specc.runtime.text.grammar import Vocabulary
from specc.runtime.text.prompt_encoder import PromptEncoder
from specc.runtime.text.turns import Turn, TurnMaker

_CONSTRAINTS = ("tools", "json_schema", "regex", "choices", "thinking_token_budget")
_VERBOSITY = {"low": "Keep your answers short.", "high": "Give full and detailed answers."}
MAX_PROMPT_LOGPROBS = 1 << 19  # in a reply, which other requests wait for while it is written


@dataclass(frozen=True)
class Query:
    """The one request that every protocol makes. Without `max_tokens`, an answer may fill the context."""

    prompts: Sequence[Any]  # texts or lists of ids if the option `raw` is set, and else lists of messages
    options: Mapping[str, Any]  # as for `generate`; None stands for the server's default
    stream: bool = False
    n: int = 1
    echo: bool = False
    wants_origins: bool = False
    verbosity: str | None = None

    @property
    def is_chat(self) -> bool:
        return not self.options.get("raw")

    @property
    def may_need_grammar(self) -> bool:
        return any(self.options.get(each) is not None for each in _CONSTRAINTS)


class Update(NamedTuple):
    choice: int
    text: str
    logprobs: list[TokenLogprobs]
    tokens: int  # so far
    is_first: bool
    finish_reason: FinishReason | None


@dataclass(eq=False)
class Job:
    """The scheduler calls `read` or `fail`, and the request's task waits for the news."""

    query: Query
    vocabulary: Vocabulary
    prompts: list[list[int]]
    generations: list[Generation]  # `n` for each prompt
    parsers: list[Any] = field(default_factory=list)  # in a chat, one for each generation
    origins: list[TokenOrigins] = field(default_factory=list)  # likewise, if they are wanted
    echoes: list[str] = field(default_factory=list)
    updates: deque[Update] = field(default_factory=deque)
    error: ApiError | None = None
    first_token_seconds: float | None = None
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    _sent: dict[int, tuple[int, int]] = field(default_factory=dict)  # each choice's pieces and tokens

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    @property
    def cached_tokens(self) -> int:
        return sum(each.request.cached_tokens or 0 for each in self.generations[:: self.query.n])

    def read(self, choice: int, tokens: int, finish_reason: FinishReason | None) -> Result | None:
        """As `Generation.read`. With no stream, only the last call makes an update."""
        generation, (pieces, first) = self.generations[choice], self._sent.get(choice, (0, 0))
        generation.read(tokens, finish_reason)
        if (result := generation.result) or (self.query.stream and len(generation.pieces) > pieces):
            text, count = "".join(generation.pieces[pieces:]), generation.count
            logprobs = generation.request.logprobs[first:count]
            reason = result.finish_reason if result else None
            self.updates.append(Update(choice, text, logprobs, count, not first, reason))
            self._sent[choice] = len(generation.pieces), count
            self.has_news.set()
        return result

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self.has_news.set()


class JobMaker:
    def __init__(
        self,
        encoder: PromptEncoder,
        tool_format: str | None,
        defaults: Mapping[str, Any] | None = None,
        has_draft_model: bool = False,
    ) -> None:
        self._encoder, self._turns = encoder, TurnMaker(encoder, tool_format)
        self._defaults, self._has_draft_model = {"temperature": 1.0, **(defaults or {})}, has_draft_model
        parse_options(self._defaults, encoder.limits)

    def log_notice(self) -> None:
        if self._turns.notice:
            logging.getLogger("specc").warning("specc: %s", self._turns.notice)

    def job(self, query: Query) -> Job:
        options = self._options(query)
        turns = [self._turn(each, query, options) for each in query.prompts]
        if (top := options.prompt_logprobs) is not None:
            listed = sum(len(each.prompt) for each in turns) * query.n * (1 + top)
            if listed > MAX_PROMPT_LOGPROBS:
                raise ApiError(
                    f"the prompts would have {listed} logprobs, and the limit is {MAX_PROMPT_LOGPROBS}; "
                    "send several requests",
                    "prompt",
                )
        generations = [each for turn in turns for each in turn.generations(query.n)]
        job = Job(query, self._turns.vocabulary, [each.prompt for each in turns], generations)
        for generation in generations:
            generation.is_streamed = query.stream
        if query.is_chat:
            job.parsers = [turn.parser() for turn in turns for _ in range(query.n)]
        if query.wants_origins:
            job.origins = [TokenOrigins(each, self._has_draft_model) for each in generations]
        if query.echo:
            job.echoes = list(map(self._text, query.prompts))
        return job

    def prompt(self, query: Query) -> list[int]:
        """The ids that the first prompt's answers would start from."""
        return self._turn(query.prompts[0], query, self._options(query)).prompt

    def _options(self, query: Query) -> Options:
        given = {name: value for name, value in query.options.items() if value is not None}
        whole_context = max(self._encoder.limits.context, given.get("min_tokens", 0))
        return parse_options({"max_tokens": whole_context} | self._defaults | given, self._encoder.limits)

    def _turn(self, prompt: Any, query: Query, options: Options) -> Turn:
        if query.is_chat:
            _parse_arguments(prompt)
            template, wish = self._encoder.template, _VERBOSITY.get(query.verbosity or "")
            if wish and template and not template.reads("verbosity"):
                prompt = _instructed(prompt, wish)
        elif isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            raise ApiError("a prompt must be text or token ids; send messages as a chat", "prompt")
        return self._turns.turn(prompt, options)

    def _text(self, prompt: Any) -> str:
        if isinstance(prompt, str):
            return prompt
        tokenizer = self._encoder.tokenizer
        return tokenizer.decode(prompt) if tokenizer else "".join(f"{each}," for each in prompt)


def _instructed(messages: list[dict[str, Any]], instruction: str) -> list[dict[str, Any]]:
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{instruction}"}, *rest]
    return [{"role": "system", "content": instruction}, *messages]


def _parse_arguments(messages: list[dict[str, Any]]) -> None:
    """Templates expect objects. JSON inside strings has passed none of the body's limits."""
    functions = [call["function"] for each in messages for call in each.get("tool_calls", ())]
    unparsed = [each for each in functions if isinstance(each["arguments"], str)]
    require_simple("".join(each["arguments"] for each in unparsed), "the JSON in the calls")
    for each in unparsed:
        each["arguments"] = parse_json(each["arguments"] or "{}", f"the arguments of {each['name'][:128]!a}")
