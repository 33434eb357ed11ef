"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Field

from specc.runtime.server.errors import ApiError
from specc.runtime.server.jobs import Job, Query, Update
from specc.runtime.server.protocols.base import Generating
from specc.runtime.server.replies import Reply, Section, SectionsReply, new_id
from specc.runtime.server.schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    BodyPart,
    Text,
    TextPart,
    ToolFunction,
    plain_text,
    refused,
    thinking_variables,
)
from specc.runtime.text.events import Event


class ThinkingBlock(BodyPart):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(BodyPart):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(BodyPart):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Text = ""
    is_error: bool = False


ContentBlock = Annotated[
    TextPart | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class BlocksMessage(BodyPart):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[ContentBlock], Field(fail_fast=True)] | str

    def plain(self) -> list[dict[str, Any]]:
        """Each tool result is a message of its own, and they come first."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        results, texts, thoughts, calls = [], [], [], []
        for block in self.content:
            if isinstance(block, ToolResultBlock):
                content = "Error: " * block.is_error + plain_text(block.content)
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
            elif isinstance(block, ToolUseBlock):
                function = {"name": block.name, "arguments": block.input}
                calls.append({"id": block.id, "type": "function", "function": function})
            elif isinstance(block, ThinkingBlock):
                thoughts.append(block.thinking)
            else:
                texts.append(block)
        extras = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
        if self.role != "assistant" and any(extras.values()):
            raise ApiError("thinking and tool_use blocks belong in an assistant's message", "messages")
        message = {"role": self.role, "content": plain_text(texts)} | {x: y for x, y in extras.items() if y}
        return results if len(results) == len(self.content) > 0 else [*results, message]


class ClientTool(ToolFunction):
    REFUSED = refused("input_examples", [])
    type: Literal["custom"] = "custom"
    parameters: dict[str, Any] | None = Field(None, alias="input_schema")


class ToolChoice(BodyPart):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(BodyPart):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: int | None = Field(default=None, ge=0)
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(BodyPart):
    type: Literal["json_schema"]
    value: dict[str, Any] = Field(alias="schema")


class OutputConfig(BodyPart):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(Generating):
    KEYS = {  # noqa: RUF012 (the base class declares the type)
        "json_schema": "output_config.format",
        "thinking_token_budget": "thinking.budget_tokens",
    }
    messages: list[BlocksMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Text = ""
    max_tokens: int | None = None
    stop_sequences: list[str] = Field([], fail_fast=True)
    tools: list[ClientTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig = ThinkingConfig()
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field({})

    def query(self) -> Query:
        messages = [{"role": "system", "content": plain_text(self.system)}] if self.system else []
        messages += (each for message in self.messages for each in message.plain())
        choice, output, thinking = self.tool_choice, self.output_config, self.thinking
        variables = thinking_variables(
            output.effort, enable_thinking=thinking.type != "disabled", thinking_budget=thinking.budget_tokens
        )
        options = self.options(self.max_tokens, self.stop_sequences) | {
            "thinking_token_budget": thinking.budget_tokens,
            "json_schema": output.format and output.format.value,
            "tools": [each.tool() for each in self.tools] or None,
            "tool_choice": {"any": "required", "tool": {"name": choice.name}}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "chat_template_kwargs": variables | self.chat_template_kwargs,
            "continue_final_message": messages[-1]["role"] == "assistant"
            and "tool_calls" not in messages[-1],
        }
        return Query([messages], options, self.stream)

    def reply(self, job: Job, name: str) -> Reply:
        return _MessagesReply(job, name, self)


_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _MessagesReply(SectionsReply):
    def __init__(self, job: Job, name: str, body: MessagesBody) -> None:
        super().__init__(job, name)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": name}
        self._stop: dict[str, Any] = {"stop_reason": None, "stop_sequence": None}
        self._stops, self._shows_thinking = body.stop_sequences, body.thinking.display != "omitted"

    def parsed(self, update: Update) -> list[Event]:
        return [each for each in super().parsed(update) if self._shows_thinking or each[0] != "reasoning"]

    def begun(self) -> Iterator[dict[str, Any]]:
        yield {"type": "message_start", "message": self.whole()}

    def opened(self, section: Section) -> Iterator[dict[str, Any]]:
        yield {"type": "content_block_start", "index": section.index, "content_block": _block(section)}

    def grown(self, section: Section, text: str) -> Iterator[dict[str, Any]]:
        kind, key = _DELTAS[section.kind]
        yield {"type": "content_block_delta", "index": section.index, "delta": {"type": kind, key: text}}

    def closed(self, section: Section, is_cut: bool) -> Iterator[dict[str, Any]]:
        yield {"type": "content_block_stop", "index": section.index}

    def ended(self, is_cut: bool) -> Iterator[dict[str, Any]]:
        if is_cut:
            self._stop["stop_reason"] = "max_tokens"
        elif stop := self._stop_sequence():
            self._stop = {"stop_reason": "stop_sequence", "stop_sequence": stop}
        else:
            self._stop["stop_reason"] = "tool_use" if any(x.call for x in self.sections) else "end_turn"
        yield {"type": "message_delta", "delta": self._stop, "usage": self._usage()}
        yield {"type": "message_stop"}

    def whole(self) -> dict[str, Any]:
        return self._head | self._stop | {"content": list(map(_block, self.sections)), "usage": self._usage()}

    def _usage(self) -> dict[str, int]:
        return {
            "input_tokens": self.job.prompt_tokens - self.job.cached_tokens,
            "cache_read_input_tokens": self.job.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.output_tokens,
        }

    def _stop_sequence(self) -> str | None:
        """Of those that the last token completed, the one that began first."""
        request = self.job.generations[0].request
        tokens = request.token_ids[: self.output_tokens]
        if not self._stops or tokens[-1] in request.end_ids:
            return None
        *before, last = map(self.job.vocabulary.bytes_of, tokens)
        text, stops = b"".join([*before, last]), {x.encode(errors="surrogatepass"): x for x in self._stops}
        starts = {stops[x]: text.find(x, max(len(text) - len(last) - len(x) + 1, 0)) for x in stops if x}
        return min((x for x in starts if starts[x] >= 0), key=starts.__getitem__, default=None)


def _block(section: Section) -> dict[str, Any]:
    if section.call:
        arguments = {}
        with suppress(ValueError, RecursionError):  # it has only begun, or was cut short
            arguments = json.loads(section.text)
        return {"type": "tool_use", "id": section.call.id, "name": section.call.name, "input": arguments}
    if section.kind == "reasoning":
        return {"type": "thinking", "thinking": section.text, "signature": ""}
    return {"type": "text", "text": section.text}
