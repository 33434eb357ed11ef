"""Splits an answer, as it arrives in pieces of any size, into reasoning, content and tool calls."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from specc.runtime.text.stop_strings import partial_match
from specc.runtime.text.tokenizer import Tokenizer

THINK_START, THINK_END = "<think>", "</think>"
CALL_START, CALL_END = "<tool_call>", "</tool_call>"
MARKERS = (THINK_START, THINK_END, CALL_START, CALL_END)
_CALL_SYNTAX = re.compile(rf'\\[\\"]|\\\Z|"|{CALL_END}')

Part = tuple[str, Any]  # "reasoning" or "content" and some text, or "call" and a function


def prompt_ending(tokenizer: Tokenizer, prompt: Sequence[int]) -> str:
    """Enough of it to show whether the template has opened or closed the reasoning."""
    return tokenizer.decode(prompt[-len(THINK_END) - 4 :]).rstrip()


class Parser:
    """What looks like a call, but is malformed or names none of the `functions`, stays content.

    `content_spans` says where in the answer the last push's content lay.
    """

    def __init__(
        self, is_reasoning: bool = False, functions: Collection[str] = (), tool_format: str = "hermes"
    ) -> None:
        self._functions, self._is_llama = functions, tool_format == "llama"
        self._state, self._held, self._strips = "reasoning" if is_reasoning else "start", "", is_reasoning
        self._call, self._is_quoted = list[str](), False  # of the open call, as far as it is scanned
        self.calls = self._pushed = self._part_start = 0
        self.content_spans: list[range] = []

    def push(self, text: str, is_last: bool = False) -> list[Part]:
        parts, state, self.content_spans = list[Part](), "", []
        is_blank = self._state == "start" and text.isspace() and self._held[-1:].isspace()
        self._held, self._pushed = self._held + text, self._pushed + len(text)
        if is_blank and not is_last:  # so that a long run of spaces is not read again for each
            return []
        while state != (state := self._state):
            if self._strips:
                self._held = self._held.lstrip()
                self._strips = not self._held
            if not self._call:
                self._part_start = self._pushed - len(self._held) - len(CALL_START) * (state == "call")
            for kind, value in getattr(self, f"_in_{state}")(is_last):
                if value:
                    parts.append((kind, value))
                if value and kind == "content":
                    self.content_spans.append(range(self._part_start, self._part_start + len(value)))
        return parts

    def split(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """With no functions: the newly settled text before the content, markers and all, and the content."""
        whole = self._held + text
        content = "".join(each for kind, each in self.push(text, is_last) if kind == "content")
        return whole[: len(whole) - len(content) - len(self._held)], content

    def _in_start(self, is_last: bool) -> list[Part]:
        if (text := self._held.lstrip()).startswith(THINK_START):
            self._state, self._held, self._strips = "reasoning", text.removeprefix(THINK_START), True
        elif is_last or not THINK_START.startswith(text):
            self._state = "answer"
        return []

    def _in_reasoning(self, is_last: bool) -> list[Part]:
        text = self._until(THINK_END, "answer", is_last)
        self._strips |= self._state != "reasoning"
        return [("reasoning", text)]

    def _in_answer(self, is_last: bool) -> list[Part]:
        """A Llama calls by answering with an object."""
        text = self._held.lstrip()
        if not (self._functions and self._is_llama) or text[:1] not in ("", "{"):
            self._state = "content"
        elif is_last:
            text, self._held = self._held, ""
            return self._calls(text, text)
        return []

    def _in_content(self, is_last: bool) -> list[Part]:
        if self._functions and not self._is_llama:
            return [("content", self._until(CALL_START, "call", is_last))]
        text, self._held = self._held, ""
        return [("content", text)]

    def _in_call(self, is_last: bool) -> list[Part]:
        """Each character is scanned once. A string may hold the closing marker."""
        text, closing = self._held, ""
        end = len(text) if is_last else partial_match(text, CALL_END)
        for found in _CALL_SYNTAX.finditer(text):
            if found[0] == '"':
                self._is_quoted = not self._is_quoted
            elif found[0] == "\\" and not is_last:
                end = found.start()
            elif found[0] == CALL_END and not self._is_quoted:
                end, closing = found.start(), CALL_END
                break
        self._call.append(text[:end])
        self._held = text[end + len(closing) :]
        if not (closing or is_last):
            return []
        inner, self._call, self._state = "".join(self._call), [], "content"
        parts = self._calls(inner.lstrip(), CALL_START + inner + closing)
        self._strips = parts[0][0] == "call"
        return parts

    def _until(self, marker: str, then: str, is_last: bool) -> str:
        before, found, after = self._held.partition(marker)
        if found:
            self._held, self._state = after, then
            return before
        safe = len(before) if is_last else partial_match(before, marker)
        self._held = before[safe:]
        return before[:safe]

    def _calls(self, text: str, otherwise: str) -> list[Part]:
        try:
            call = json.loads(text)
            name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
            if name in self._functions and isinstance(arguments, dict):
                written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                self.calls += 1
                return [("call", {"name": name, "arguments": written})]
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        return [("content", otherwise)]
