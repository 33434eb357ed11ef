"""Splits an answer, as it arrives in pieces of any size, into reasoning, content and tool calls."""

import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, Literal

from specc.runtime.artifact.chat_format import CallFormat, CallStart, ChatFormat, ReasoningFormat
from specc.runtime.text.argument_reader import ArgumentReader
from specc.runtime.text.constraints import Function
from specc.runtime.text.events import CallHead, Event
from specc.runtime.text.markup import HERMES, THINK, trigger_of
from specc.runtime.text.scanner import NAME, Reading, Scanner

_SPACES = re.compile(r"\s+")


@dataclass(frozen=True)
class AnswerStart:
    """A model's format, and how far into its answer the prompt has gone.

    It is `open` if the model may yet begin to reason, and at the `answer` if the prompt has ruled that out.
    """

    format: ChatFormat = field(default_factory=ChatFormat)
    place: Literal["open", "reasoning", "answer", "content"] = "open"

    @property
    def reasoning(self) -> ReasoningFormat:
        return self.format.reasoning or THINK

    @property
    def calls(self) -> CallFormat:
        return self.format.calls or HERMES


class Parser:
    """A call starts once it has named one of the `functions`. What only looks like its start stays content.

    `content_spans` says where in the answer the last push's content lay.
    """

    def __init__(self, start: AnswerStart, functions: Iterable[Function] = ()) -> None:
        self._start, self._functions = (
            start,
            {each["name"]: each.get("parameters") or {} for each in functions},
        )
        self._scanner, self._events = Scanner(), list[Event]()
        self._arguments = ArgumentReader(self._scanner, partial(self._emit, "arguments"))
        self._reading = self._answer()
        self.calls, self.content_spans = 0, list[range]()
        self.is_call_unfinished = False  # the last one's arguments

    @property
    def position(self) -> int:
        """How much of the answer is settled."""
        return self._scanner.position

    def push(self, text: str, is_last: bool = False) -> list[Event]:
        self._scanner.feed(text, is_last)
        self._events, self.content_spans, events = [], [], list[Event]()
        next(self._reading, None)
        for kind, run in groupby(self._events, lambda event: event[0]):
            values = [value for _, value in run]
            events += [(kind, each) for each in (["".join(values)] if kind == "arguments" else values)]
        return events

    def _emit(self, kind: Any, text: str) -> None:
        if text:
            self._events.append((kind, text))
        if text and kind == "content":
            self.content_spans.append(range(self.position, self.position + len(text)))

    def _answer(self) -> Reading[None]:
        scanner, place, reasoning = self._scanner, self._start.place, self._start.reasoning
        if place == "reasoning" or (place != "content" and (yield from scanner.take(reasoning.opening))):
            yield from scanner.run(_SPACES, len)
            scanner.skip(
                len((yield from scanner.until([reasoning.closing], partial(self._emit, "reasoning"))))
            )
            yield from scanner.run(_SPACES, len)
        starts = self._start.calls.starts if self._functions else ()
        opening = self._start.format.content_opening
        if place != "content" and not (opening and (yield from self._content_opening(opening))):
            yield from self._calls(starts)
        yield from self._content([each for each in starts if each.may_follow_text])

    def _content_opening(self, opening: str) -> Reading[bool]:
        """Its own last whitespace counts, since it may be all that tells it from a function's name."""
        found = yield from self._scanner.match(opening)
        if not found:
            return False
        count, space = len(found[0]), opening[len(opening.rstrip()) :]
        if (yield from self._scanner.peek(count + len(space)))[count:] != space:
            return False
        self._scanner.skip(count + len(space))
        return True

    def _content(self, starts: list[CallStart]) -> Reading[None]:
        scanner, closing = self._scanner, self._start.format.content_closing
        markers = [*map(trigger_of, starts), *filter(None, [closing])]
        while found := (yield from scanner.until(markers, partial(self._emit, "content"))):
            if found == closing:
                scanner.skip(len(found))
            elif not (yield from self._calls(starts)):
                self._emit("content", found)
                scanner.skip(len(found))

    def _calls(self, starts: Iterable[CallStart]) -> Reading[bool]:
        """Reads all the calls that begin here, if any do."""
        scanner, form, name = self._scanner, self._start.calls, None
        for start in starts:
            name = name or (yield from self._name(start.before_name, start.after_name))
        if not name:
            return False
        endings = [form.end] if form.between is None else [form.between, form.end]
        while name:
            self.calls, self.is_call_unfinished = self.calls + 1, True
            self._events.append(("call", CallHead(f"call_{uuid.uuid4().hex[:24]}", name)))
            if form.tagged:
                is_whole = yield from self._arguments.tagged(form.tagged, self._functions[name], endings)
            else:
                is_whole = yield from self._arguments.value()
            name, self.is_call_unfinished = None, not is_whole
            if is_whole and form.between is not None:
                name = yield from self._name(form.between, form.starts[0].after_name)
        if (yield from scanner.take(form.end)) is None and scanner.is_last:
            tagged = [form.tagged.next_key, form.tagged.first_key] if form.tagged else []
            if any(map(scanner.is_begun, endings + tagged)):  # a limit cut the markup short
                yield from scanner.until((), len)
        yield from scanner.run(_SPACES, len)
        return True

    def _name(self, before: str, after: str) -> Reading[str | None]:
        bracket = "" if self._start.calls.tagged else " {"
        found = yield from self._scanner.match(before + NAME + after + bracket)
        if not found or found["name"] not in self._functions:
            return None
        self._scanner.skip(len(found[0]) - bool(bracket))
        return found["name"]


class ReasoningSplitter:
    def __init__(self, start: AnswerStart) -> None:
        self._parser, self._held = (
            Parser(replace(start, format=replace(start.format, content_closing=""))),
            "",
        )

    def split(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """The newly settled text before the content, markup and all, and the content."""
        whole, before = self._held + text, self._parser.position
        content = "".join(each for kind, each in self._parser.push(text, is_last) if kind == "content")
        self._held = whole[(settled := self._parser.position - before) :]
        return whole[: settled - len(content)], content
