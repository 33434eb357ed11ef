"""Rewords messages in OpenAI's shape, so that the model's own template shows all that they say."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from specc.runtime.artifact.chat_format import ChatFormat, TemplateTraits
from specc.runtime.errors import OptionError, SpeccError
from specc.runtime.options import Options
from specc.runtime.text.markup import HERMES, written
from specc.runtime.text.probes import with_reasoning

_Message = dict[str, Any]
_INSTRUCTIONS = "You can call these functions:\n<tools>\n{tools}\n</tools>\nTo call one, write {example}"
_EXAMPLE = "function_name", {"parameter": "value"}
_SHORT_ID = 9  # letters and digits


def adapted(
    messages: Sequence[_Message], options: Options, chat: ChatFormat
) -> tuple[list[_Message], dict[str, Any]]:
    """The messages, which it changes, and the template's variables."""
    traits, variables = chat.traits, dict(options.chat_template_kwargs)
    if options.continue_final_message:
        if messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
            raise OptionError(
                "continue_final_message needs a last message from the assistant, with no tool calls",
                "continue_final_message",
            )
        variables["continue_final_message"] = True
    for number, message in enumerate(messages, 1):
        _normalise(message, number, traits)
    messages = list(messages)
    if traits.tools == "functions":
        variables.setdefault("functions", "[]")
    if options.tool_use.tools:
        _offer_tools(messages, variables, options, chat)
    if traits.writes_calls and not traits.writes_several_calls:
        messages = list(_one_call_a_turn(messages))
    for message in messages:
        _write_calls(message, chat)
    messages = _with_known_roles(messages, traits)
    for place, message in enumerate(messages):
        if reasoning := message.get("reasoning_content"):
            messages[place] = _with_thought(message, reasoning, chat)
    return messages, variables


def _normalise(message: _Message, number: int, traits: TemplateTraits) -> None:
    if message["role"] == "developer":
        message["role"] = "system"
    message.setdefault("content", "")
    if not traits.takes_parts or message.get("tool_calls") or message.get("reasoning_content"):
        message["content"] = _joined(message["content"])
    if not isinstance(calls := message.pop("tool_calls", []), list | tuple):
        calls = [calls]
    if calls:
        message["tool_calls"] = [_call(each, number) for each in calls]


def _joined(content: Any) -> Any:
    """One string, if all its parts are text."""
    if isinstance(content, list) and all(
        isinstance(each, Mapping) and isinstance(each.get("text"), str) for each in content
    ):
        return "\n".join(each["text"] for each in content)
    return content


def _call(call: Any, number: int) -> dict[str, Any]:
    try:
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(arguments)
        if isinstance(function["name"], str) and isinstance(arguments, dict):
            id_ = str(call.get("id") or f"call_{number}")
            return {
                "id": id_,
                "type": "function",
                "function": {"name": function["name"], "arguments": arguments},
            }
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        pass
    raise SpeccError(f"a tool call in message {number} must have a name, and a JSON object as its arguments")


def _offer_tools(
    messages: list[_Message], variables: dict[str, Any], options: Options, chat: ChatFormat
) -> None:
    """A template lists the tools only where the calls that it asks for are known. Else the prompt does."""
    tools, way = list(options.tool_use.tools), chat.traits.tools if chat.calls else "never"
    if chat.traits.needs_descriptions:
        blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [
            each | {"function": each["function"] | blank | each["function"]} for each in map(dict, tools)
        ]
    if way == "variable":
        variables["tools"] = tools
        return
    functions = json.dumps([each["function"] for each in tools], ensure_ascii=False)
    if way == "functions":
        variables["functions"] = functions
        return
    if way == "never" and not options.tool_use.functions:
        return
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": ""})
    if way == "system":
        messages[0]["tools"] = functions
    else:
        listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in tools)
        text = _INSTRUCTIONS.format(tools=listed, example=written([_EXAMPLE], chat.calls or HERMES))
        messages[0]["content"] = _concatenated([messages[0]["content"], text])


def _one_call_a_turn(messages: list[_Message]) -> Iterator[_Message]:
    """Each call is followed by its own result."""
    place = 0
    while place < len(messages):
        message, first = messages[place], (place := place + 1)
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        while place < len(messages) and messages[place]["role"] == "tool":
            place += 1
        order = {call["id"]: number for number, call in enumerate(calls)}
        results = sorted(
            messages[first:place], key=lambda x: order.get(str(x.get("tool_call_id")), len(calls))
        )
        for number, call in enumerate(calls):
            yield ({"role": message["role"], "content": ""} if number else message) | {"tool_calls": [call]}
            yield from results[number : number + 1]
        yield from results[len(calls) :]


def _write_calls(message: _Message, chat: ChatFormat) -> None:
    traits, calls = chat.traits, message.get("tool_calls", [])
    if traits.short_ids and "tool_call_id" in message:
        message["tool_call_id"] = _short(str(message["tool_call_id"]))
    if calls and not traits.writes_calls:
        pairs = [
            (each["function"]["name"], each["function"]["arguments"]) for each in message.pop("tool_calls")
        ]
        message["content"] = _concatenated([message["content"], written(pairs, chat.calls or HERMES)], "\n")
        return
    for call in calls:
        if traits.short_ids:
            call["id"] = _short(call["id"])
        if traits.arguments_as_text:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    if calls and traits.null_content:
        message["content"] = None


def _short(id_: str) -> str:
    if len(id_) == _SHORT_ID and id_.isalnum():
        return id_
    return hashlib.sha256(id_.encode(errors="replace")).hexdigest()[:_SHORT_ID]


def _with_known_roles(messages: list[_Message], traits: TemplateTraits) -> list[_Message]:
    """A role that the template lacks becomes the user's. Neighbours join, as roles may have to alternate."""
    groups: list[list[_Message]] = []
    may_lead = traits.system == "first" or (traits.system == "asked" and messages[-1]["role"] != "tool")
    was_changed = False
    for message in messages:
        role = message["role"]
        is_leading = not groups or (len(groups) == 1 and groups[0][0]["role"] == "system")
        is_changed = role == "system" and traits.system != "anywhere"
        if is_changed and not (is_leading and may_lead):
            message["role"] = "user"
        elif role == "tool" and not traits.writes_results:
            text = _concatenated(["<tool_response>", message["content"], "</tool_response>"], "\n")
            message, is_changed = {"role": "user", "content": text}, True
        if groups and (is_changed or was_changed) and groups[-1][0]["role"] == message["role"]:
            groups[-1].append(message)
        else:
            groups.append([message])
        was_changed = is_changed
    return [
        group[0] | {"content": _concatenated([each["content"] for each in group])} if group[1:] else group[0]
        for group in groups
    ]


def _concatenated(contents: list[Any], separator: str = "\n\n") -> str:
    texts = list(map(_joined, contents))
    if not all(isinstance(each, str) for each in texts):
        raise SpeccError("a message has a part that is not text; give only text")
    return separator.join(filter(None, texts))


def _with_thought(message: _Message, reasoning: Any, chat: ChatFormat) -> _Message:
    if chat.reasoning and chat.reasoning.is_channel and message.get("tool_calls") and message["content"]:
        # Text beside a call goes in the channel of reasoning, and a template refuses to choose between them.
        reasoning, message["content"] = _concatenated([reasoning, message["content"]]), ""
    if isinstance(message["content"], list):
        return message
    return with_reasoning(message, reasoning, chat.traits.reasoning_key)
