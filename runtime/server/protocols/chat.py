"""OpenAI's /v1/chat/completions."""

from typing import Any, Literal

from pydantic import Field

from specc.runtime.server.errors import ApiError
from specc.runtime.server.jobs import Job, Query, Update
from specc.runtime.server.protocols.choices import ChoicesReply, WithChoices
from specc.runtime.server.protocols.logprobs import ContentLogprobs
from specc.runtime.server.replies import Reply
from specc.runtime.server.schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    BodyPart,
    Text,
    ToolFunction,
    Verbosity,
    plain_text,
    refused,
    thinking_variables,
)
from specc.runtime.text.events import Event


class Tool(BodyPart):
    type: Literal["function"]
    function: ToolFunction


class CalledFunction(BodyPart):
    name: str
    arguments: str | dict[str, Any]


class ToolCall(BodyPart):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(BodyPart):
    REFUSED = refused("audio images function_call refusal prefix partial", False, "", [])
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS)
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    def plain(self, place: str) -> dict[str, Any]:
        if self.content is None and self.role != "assistant":
            raise ApiError(f"{place} has no content; give it some text", place)
        message = self.model_dump(include={"role", "name", "tool_call_id"}, exclude_none=True)
        message["content"] = plain_text(self.content or "")
        if reasoning := self.reasoning_content or self.reasoning:
            message["reasoning_content"] = reasoning
        if self.tool_calls:
            message["tool_calls"] = [each.model_dump() for each in self.tool_calls]
        return message


class Chat(WithChoices):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Tool | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None  # vLLM's
    verbosity: Verbosity | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    parse_special_tokens: bool = False
    store: bool = False  # for the provider's own records, of which there are none

    def query(self) -> Query:
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ; give one of them", "max_tokens")
        variables = thinking_variables(self.reasoning_effort, verbosity=self.verbosity)
        if not (self.add_generation_prompt or self.continue_final_message):
            variables["add_generation_prompt"] = False
        choice = self.tool_choice
        options = self.options(next(iter(limits), None), self.stop) | self.output_rule()
        options |= {
            "thinking_token_budget": self.thinking_token_budget,
            "logprobs": self.logprobs,
            "top_logprobs": None if self.logprobs is False and not self.top_logprobs else self.top_logprobs,
            "tools": [each.function.tool() for each in self.tools] or None,
            "tool_choice": choice if isinstance(choice, str) else choice.function.tool(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": variables | self.chat_template_kwargs,
            "continue_final_message": self.continue_final_message,
            "parse_special_tokens": self.parse_special_tokens,
        }
        messages = [each.plain(f"messages.{number}") for number, each in enumerate(self.messages)]
        return Query(
            [messages],
            options,
            self.stream,
            self.n,
            wants_origins=self.return_speculation,
            verbosity=self.verbosity,
        )

    def reply(self, job: Job, name: str) -> Reply:
        return _ChatReply(job, name, self)


class _ChatReply(ChoicesReply):
    def __init__(self, job: Job, name: str, body: Chat) -> None:
        super().__init__(job, name, body, "chat.completion" + ".chunk" * body.stream, "chatcmpl-")
        self._logprobs = [ContentLogprobs(job, each) for each in range(body.n)]
        self._calls = [0] * body.n

    def choice(self, update: Update) -> dict[str, Any]:
        is_streamed, events = self.job.query.stream, self.parsed(update)
        message: dict[str, Any] = {"role": "assistant"} if update.is_first else {}
        content, reasoning = (
            "".join(x for kind, x in events if kind == each) for each in ("content", "reasoning")
        )
        calls = self._tool_calls(update.choice, events)
        if content or (update.is_first and (is_streamed or not calls)):
            message["content"] = content
        elif not is_streamed:
            message["content"] = None
        if reasoning:  # clients know it by either name
            message["reasoning_content"] = message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = [x | {"index": i} if is_streamed else x for i, x in calls.items()]
        entries = self._logprobs[update.choice].take(update)
        is_cut = update.finish_reason != "stop" or self.job.parsers[update.choice].is_call_unfinished
        has_called = self._calls[update.choice] and not is_cut
        return {
            "delta" if is_streamed else "message": message,
            "logprobs": {"content": entries} if entries or update.logprobs else None,
            "finish_reason": "tool_calls" if has_called else update.finish_reason,
        }

    def _tool_calls(self, choice: int, events: list[Event]) -> dict[int, dict[str, Any]]:
        """By index. One that began in an earlier chunk has only more arguments."""
        calls: dict[int, dict[str, Any]] = {}
        for kind, value in events:
            if kind == "call":
                function = {"name": value.name, "arguments": ""}
                calls[self._calls[choice]] = {"id": value.id, "type": "function", "function": function}
                self._calls[choice] += 1
            elif kind == "arguments":
                call = calls.setdefault(self._calls[choice] - 1, {"function": {"arguments": ""}})
                call["function"]["arguments"] += value
        return calls
