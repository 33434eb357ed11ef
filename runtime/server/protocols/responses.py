"""OpenAI's /v1/responses. Nothing is stored, so each request brings its whole conversation."""

import itertools
import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from specc.runtime.server.jobs import Job, Query, Update
from specc.runtime.server.protocols.base import Generating
from specc.runtime.server.protocols.choices import ANY_OBJECT, JsonSchema
from specc.runtime.server.protocols.logprobs import ContentLogprobs
from specc.runtime.server.replies import Reply, Section, SectionsReply, new_id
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


class MessageItem(BodyPart):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class ReasoningPart(BodyPart):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class ReasoningItem(BodyPart):
    type: Literal["reasoning"]
    content: list[ReasoningPart] = Field([], fail_fast=True)
    summary: list[ReasoningPart] = Field([], fail_fast=True)


class CallItem(BodyPart):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(BodyPart):
    type: Literal["function_call_output"]
    call_id: str
    output: Text


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem,
    Field(discriminator="type"),
    BeforeValidator(lambda given: {"type": "message"} | given if isinstance(given, dict) else given),
]


class _FunctionType(BodyPart):
    """Comes first, so that a hosted tool is refused for its type."""

    type: Literal["function"]


class FunctionTool(ToolFunction, _FunctionType):
    pass


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextConfig(BodyPart):
    format: TextFormat = TextFormat()
    verbosity: Verbosity | None = None


class ReasoningConfig(BodyPart):
    REFUSED = refused("mode", "standard") | refused("context", "auto")
    effort: str | None = None
    summary: str | None = None  # the whole reasoning is given


class ResponsesBody(Generating):
    KEYS = {"json_schema": "text.format"}  # noqa: RUF012 (the base class declares the type)
    input: Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)] | str
    instructions: str | None = None
    max_output_tokens: int | None = None
    stop: Any = None
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: FunctionTool | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    chat_template_kwargs: dict[str, Any] = Field({})
    include: list[str] = Field([], fail_fast=True)
    top_logprobs: int | None = None
    truncation: Literal["auto", "disabled"] = "disabled"  # too long a prompt is refused either way
    metadata: dict[str, Any] = Field({})

    def query(self) -> Query:
        wanted, choice = self.text.format, self.tool_choice
        variables = thinking_variables(self.reasoning.effort, verbosity=self.text.verbosity)
        options = self.options(self.max_output_tokens, self.stop) | {
            "json_schema": {"json_schema": wanted.value, "json_object": ANY_OBJECT}.get(wanted.type),
            "logprobs": "message.output_text.logprobs" in self.include or None,
            "top_logprobs": self.top_logprobs or None,
            "tools": [each.tool() for each in self.tools] or None,
            "tool_choice": choice if isinstance(choice, str) else choice.tool(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": variables | self.chat_template_kwargs,
        }
        return Query([self._messages()], options, self.stream, verbosity=self.text.verbosity)

    def reply(self, job: Job, name: str) -> Reply:
        return _ResponsesReply(job, name, self)

    def _messages(self) -> list[dict[str, Any]]:
        """The items of one answer, from its reasoning to its calls, make one assistant message."""
        messages: list[dict[str, Any]] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]

        def answer(*without: str) -> dict[str, Any]:
            if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, without)):
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in self.input:
            if isinstance(item, CallOutputItem):
                content = plain_text(item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            elif isinstance(item, CallItem):
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                answer().setdefault("tool_calls", []).append(call)
            elif isinstance(item, ReasoningItem):
                if text := "\n".join(each.text for each in item.content or item.summary):
                    answer("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
            elif item.role == "assistant":
                answer("content")["content"] = plain_text(item.content)
            else:
                messages.append({"role": item.role, "content": plain_text(item.content)})
        return messages


_PREFIXES = {"reasoning": "rs_", "content": "msg_", "call": "fc_"}
_STREAMS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "temperature", "top_p"),
    *("parallel_tool_calls", "tool_choice", "tools"),
}


class _ResponsesReply(SectionsReply):
    def __init__(self, job: Job, name: str, body: ResponsesBody) -> None:
        super().__init__(job, name)
        self._numbers, self._item_id = itertools.count(), ""
        # A number too large for a float has become infinite, which JSON cannot say.
        self._response = json.loads(
            json.dumps(body.model_dump(include=_ECHOED)), parse_constant=lambda _: None
        ) | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": False,
            "usage": None,
        }
        self._output: list[dict[str, Any]] = []
        self._logprobs = ContentLogprobs(job, 0)
        self._unsent, self._sent = list[dict[str, Any]](), list[dict[str, Any]]()  # of the open section

    def parsed(self, update: Update) -> list[Event]:
        events = super().parsed(update)
        self._unsent += self._logprobs.take(update)
        return events

    def begun(self) -> Iterator[dict[str, Any]]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def opened(self, section: Section) -> Iterator[dict[str, Any]]:
        self._item_id, self._sent = new_id(_PREFIXES[section.kind]), []
        item = self._item(section, "in_progress", [])
        yield self._event("output_item.added", output_index=section.index, item=item)
        if not section.call:
            yield self._event("content_part.added", **self._place(section), part=self._part(section))

    def grown(self, section: Section, text: str) -> Iterator[dict[str, Any]]:
        fields = {}
        if section.kind == "content":
            fields["logprobs"], self._unsent = self._unsent, []
            self._sent += fields["logprobs"]
        yield self._text_event(section, "delta", delta=text, **fields)

    def closed(self, section: Section, is_cut: bool) -> Iterator[dict[str, Any]]:
        if section.call:
            yield self._text_event(section, "done", name=section.call.name, arguments=section.text)
        else:
            fields = {"logprobs": self._sent} if section.kind == "content" else {}
            yield self._text_event(section, "done", text=section.text, **fields)
            yield self._event("content_part.done", **self._place(section), part=self._part(section))
        self._output.append(
            self._item(section, "incomplete" if is_cut else "completed", [self._part(section)])
        )
        yield self._event("output_item.done", output_index=section.index, item=self._output[-1])

    def ended(self, is_cut: bool) -> Iterator[dict[str, Any]]:
        job, status = self.job, "incomplete" if is_cut else "completed"
        usage = {
            "input_tokens": job.prompt_tokens,
            "input_tokens_details": {"cached_tokens": job.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": job.prompt_tokens + self.output_tokens,
        }
        details = {"reason": "max_output_tokens"} if is_cut else None
        ending = {"status": status, "incomplete_details": details, "output": self._output, "usage": usage}
        self._response = self._response | ending
        yield self._event(status, response=self._response)

    def whole(self) -> dict[str, Any]:
        return self._response

    def _reasoning_tokens(self) -> int:
        """As many as it takes to write that much text from the start, which is where reasoning lies."""
        length = sum(len(each.text) for each in self.sections if each.kind == "reasoning")
        return sum(each.start < length for each in self.job.generations[0].spans if each)

    def _item(self, section: Section, status: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
        item = {"id": self._item_id, "status": status}
        if call := section.call:
            function = {"call_id": call.id, "name": call.name, "arguments": section.text}
            return item | {"type": "function_call"} | function
        if section.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": parts}
        return item | {"type": "message", "role": "assistant", "content": parts}

    def _place(self, section: Section) -> dict[str, Any]:
        place = {"item_id": self._item_id, "output_index": section.index}
        return place if section.call else place | {"content_index": 0}

    def _text_event(self, section: Section, stage: str, **fields: Any) -> dict[str, Any]:
        return self._event(f"{_STREAMS[section.kind]}.{stage}", **self._place(section), **fields)

    def _event(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _part(self, section: Section) -> dict[str, Any]:
        part = {"type": _STREAMS[section.kind], "text": section.text}
        return part | {"annotations": [], "logprobs": [*self._sent]} if section.kind == "content" else part
