"""The markup of answers: its pieces, the two formats that can be asked for by name, and writing a call."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from typing import Any

from specc.runtime.artifact.chat_format import ID, NUMBER, CallFormat, CallStart, ChatFormat, ReasoningFormat

THINK = ReasoningFormat("<think>", "</think>")  # recognised in any model that has no other
HERMES = CallFormat(
    (CallStart('<tool_call>\n{"name": "', '", "arguments": '),),
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    end="}\n</tool_call>",
)
LLAMA = CallFormat((CallStart('{"name": "', '", "parameters": ', may_follow_text=False),), None, "}")
NAMED_FORMATS = {"hermes": HERMES, "llama": LLAMA}
MARKERS = (THINK.opening, THINK.closing, "<tool_call>", "</tool_call>")
MAX_SPACE = 64  # characters of whitespace beside a piece of markup

TAG = re.compile(r"<[^<>\s]{1,40}>|\[[A-Z_/ ]{2,40}\]")
_ATOM = re.compile(rf"{TAG.pattern}|{re.escape(ID)}|{re.escape(NUMBER)}|\w+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    """Tags, words and single characters."""
    return _ATOM.findall(text)


def common_start(*texts: str) -> str:
    """It never ends inside a tag or a word."""
    shared = []
    for column in zip(*map(atoms, texts), strict=False):
        if len(set(column)) > 1:
            break
        shared.append(column[0])
    return "".join(shared)


def trigger_of(start: CallStart) -> str:
    """The text that, anywhere in the content, commits the model to a call."""
    text = start.before_name.lstrip()
    return found[0] if (found := TAG.match(text)) else text.split()[0].partition(ID)[0].partition(NUMBER)[0]


def markup_of(chat: ChatFormat) -> list[str]:
    """Every piece that a parser must see, even where it is made of special tokens."""

    def texts(value: Any) -> Iterator[str]:
        if isinstance(value, str):
            yield value
        elif isinstance(value, tuple):
            for each in value:
                yield from texts(each)

    return list(texts((astuple(chat.reasoning or THINK), astuple(chat.calls or HERMES))))


def written(calls: Sequence[tuple[str, Mapping[str, Any]]], form: CallFormat) -> str:
    """Names and arguments, as the model would write them."""
    start, text = form.starts[0], ""
    for number, (name, arguments) in enumerate(calls):
        between = f"{form.end}\n{start.before_name}" if form.between is None else form.between
        before, after = (
            _filled(each, number) for each in (between if number else start.before_name, start.after_name)
        )
        text += before + name + after + _arguments(arguments, form)
    return text + _filled(form.end, len(calls))


def _filled(markup: str, number: int) -> str:
    return markup.replace(ID, f"call{number:05}").replace(NUMBER, str(number))


def _arguments(arguments: Mapping[str, Any], form: CallFormat) -> str:
    if not (tags := form.tagged):
        return json.dumps(arguments, ensure_ascii=False)
    text = ""
    for key, value in arguments.items():
        text += (tags.next_key if text else tags.first_key) + key
        if isinstance(value, str) and tags.after_text:
            text += tags.before_text + value + tags.after_text
        else:
            text += tags.before_value + value_text(value, tags.quote) + tags.after_value
    return text


def value_text(value: Any, quote: str) -> str:
    if quote and isinstance(value, str):
        return quote + value + quote
    if quote and isinstance(value, list):
        return f"[{','.join(value_text(each, quote) for each in value)}]"
    if quote and isinstance(value, dict):
        return "{" + ",".join(f"{key}:{value_text(each, quote)}" for key, each in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def summary(chat: ChatFormat) -> list[tuple[str, str]]:
    """For `compile` and `inspect` to print."""
    reasoning, calls = "none found", "none found, so a prompt teaches <tool_call> JSON"
    if chat.reasoning:
        reasoning = f"{chat.reasoning.opening}...{chat.reasoning.closing}"
    if chat.calls:
        calls = written([("NAME", {"KEY": "TEXT"})], chat.calls)
    return [("Reasoning", reasoning.replace("\n", "")), ("Tool calls", calls.replace("\n", ""))]
