"""Works out how a model writes reasoning and calls, from how its chat template writes them."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from specc.runtime.artifact.chat_format import (
    ID,
    MAX_MARKUP,
    NUMBER,
    CallFormat,
    CallStart,
    ChatFormat,
    ReasoningFormat,
    TaggedArguments,
)
from specc.runtime.text.chat_template import ChatTemplate, Message
from specc.runtime.text.markup import TAG, THINK, atoms, common_start
from specc.runtime.text.probes import (
    ANSWER,
    IDS,
    KEYS,
    NAMES,
    QUESTION,
    TEXT,
    THINKING,
    THOUGHT,
    USER,
    VALUES,
    Prober,
    with_reasoning,
)

_NUMBERS = 7351, 7352
_PAIRED = re.compile(r"([<\[])/?([^/]+)")
_PLAIN_PATTERN = re.compile(r"(?:\\s\*)?((?:\\\W|[^\\.^$*+?{}\[\]|()])+)(?:\\s\*)?")
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{KEYS[0]}"\s*:\s*"{VALUES[0]}"\s*\}}')


def find_format(template: ChatTemplate, end_tokens: Collection[str]) -> ChatFormat:
    """`end_tokens` are the spellings of the EOS ids, which show where an answer stops."""
    return _Finder(template, end_tokens).find()


class _Finder:
    """A rendering that is not of the expected shape raises ValueError, and that part is then not found."""

    def __init__(self, template: ChatTemplate, end_tokens: Collection[str]) -> None:
        self._source, self._prober = template.source, Prober(template)
        self._end = re.compile("|".join(map(re.escape, filter(None, end_tokens))) or "(?!)")
        self._prompts = [self._prober.prompt([USER], tools=None, **each) for each in THINKING]
        self._plain = self._prober.answered(ANSWER)
        # What opens every answer: the role's name, as a rule.
        openings = [self._prober.prompt([USER], **each).rpartition(QUESTION)[2] for each in THINKING]
        alike = [
            each for each in openings if common_start(each, openings[0])
        ]  # a switch may extend the question
        self._header = common_start(*map(self._last_turn, [*alike, self._plain.partition(TEXT)[0]]))
        self._cue = self._last_turn(openings[1]).removeprefix(self._header)
        self._found = ChatFormat(traits=self._prober.traits)

    def find(self) -> ChatFormat:
        for step in (
            self._find_paired_tags,
            self._find_written_reasoning,
            self._find_content,
            self._find_calls,
        ):
            with suppress(ValueError):
                self._found = replace(self._found, **step())
        return self._found

    def _find_paired_tags(self) -> dict[str, Any]:
        """A template that drops reasoning may still open or close it at the end of the prompt."""
        for prompt in self._prompts:
            before, _, after = prompt.rpartition(QUESTION)
            last = "".join(atoms(after[-MAX_MARKUP:].rstrip())[-1:])
            if TAG.fullmatch(last) and (found := _PAIRED.fullmatch(last)):
                opening, closing = found[1] + found[2], f"{found[1]}/{found[2]}"
                if opening in self._source and closing in self._source and opening not in before:
                    return {"reasoning": ReasoningFormat(opening, closing)}
        return {"reasoning": THINK} if THINK.opening in self._source or THINK.closing in self._source else {}

    def _find_written_reasoning(self) -> dict[str, Any]:
        prober, gaps = self._prober, []
        for answer, word in ((ANSWER, TEXT), (prober.calling({}), NAMES[0])):
            text = prober.answered(
                with_reasoning(answer, THOUGHT, prober.traits.reasoning_key), **THINKING[1]
            )
            with suppress(ValueError):
                gaps.append(_split(text, THOUGHT, word)[:2])
        if not gaps or not (after := gaps[0][1].strip()):
            return {}
        # Where the prompt opens the reasoning, the answer does not repeat that.
        own = self._last_turn(gaps[0][0]).removeprefix(self._header)
        opening = own.strip() or self._cue.strip() or "".join(atoms(self._header.rstrip())[-1:])
        shared = common_start(*(each[1].strip() for each in gaps)).strip() if len(gaps) > 1 else ""
        closing = shared or (found[0] if (found := TAG.match(after)) else after.splitlines()[0])
        is_channel = all(each.rstrip().endswith(closing) for each in self._prompts) and bool(own.strip())
        return {"reasoning": ReasoningFormat(opening, closing, is_channel)}

    def _find_content(self) -> dict[str, Any]:
        before, after = _split(self._plain, TEXT)
        closing = self._end.split(after)[0] if self._end.search(after) else ""
        return {"content_opening": self._answer_start(before).lstrip(), "content_closing": closing.strip()}

    def _find_calls(self) -> dict[str, Any]:
        prober, one = self._prober, {KEYS[0]: VALUES[0]}
        if not prober.traits.writes_calls:
            return {}
        before, rest = _split(self._written(prober.calling(one)), NAMES[0])
        tagged, closing = None, ""
        if found := _JSON_ARGUMENTS.search(rest):
            after_name, end, last = rest[: found.start()], rest[found.end() :], found[0]
        else:
            tagged, after_name, end = self._tagged()
            last, closing = VALUES[0], tagged.after_text or '"' + tagged.after_value
        between = None
        if prober.traits.writes_several_calls:
            text = self._written(prober.calling(one, one))
            between, end = (_after(closing, each) for each in _split(text, last, NAMES[1], last)[1::2])
        starts = self._starts(self._answer_start(before), after_name)
        return {"calls": CallFormat(starts, between, self._without_turn_end(end), tagged, "\n" in last)}

    def _tagged(self) -> tuple[TaggedArguments, str, str]:
        """The arguments' markup, what follows the name, and what ends the call."""

        def gaps(*values: Any) -> list[str]:
            text = self._written(self._prober.calling(dict(zip(KEYS, values, strict=True))))
            return _split(text, NAMES[0], KEYS[0], str(values[0]), KEYS[1], str(values[1]))[1:]

        to_key, before_text, text_to_key, _, text_to_end = gaps(*VALUES)
        _, before_value, value_to_key, _, value_to_end = gaps(*_NUMBERS)
        after_text = common_start(text_to_key, text_to_end).rstrip()
        after_value = common_start(value_to_key, value_to_end).rstrip()
        if (before_text, after_text) == (before_value + '"', '"' + after_value):
            before_text, after_text = before_value, ""
        elif not after_text:
            raise ValueError("nothing ends a string")
        empty = _split(self._written(self._prober.calling({})), NAMES[0])[1]
        after_name = common_start(to_key, empty).rstrip()
        nested = self._written(self._prober.calling({KEYS[0]: {KEYS[1]: VALUES[0]}}))
        quoted = re.search(rf"\{{{KEYS[1]}:(\S+){VALUES[0]}\1\}}", nested)
        first_key, next_key = _after(after_name, to_key), _after(after_value, value_to_key)
        tagged = TaggedArguments(
            first_key,
            next_key,
            before_text,
            after_text,
            before_value,
            after_value,
            quoted[1] if quoted else "",
        )
        return tagged, after_name, _after(after_value, value_to_end)

    def _starts(self, before_name: str, after_name: str) -> tuple[CallStart, ...]:
        before_name, reasoning = before_name.lstrip(), self._found.reasoning
        if reasoning and reasoning.is_channel:
            # A message's header names a channel and a recipient, and models write them in either order.
            channel, space, rest = after_name.partition(" ")
            swapped = [CallStart(f"{channel} {before_name}", space + rest, False)] * bool(space)
            return CallStart(before_name, after_name, False), *swapped
        later = before_name if TAG.match(before_name) else ""
        with suppress(ValueError):
            text = self._written(self._prober.calling({}) | {"content": TEXT})
            later = self._without_reasoning(_split(text, TEXT, NAMES[0])[1])
            later = self._end.split(later)[-1].removeprefix(self._header).lstrip()
            later = later.removeprefix(self._found.content_closing).lstrip()
        if not later or later == before_name:
            return (CallStart(before_name, after_name, bool(later)),)
        return CallStart(before_name, after_name, bool(TAG.match(before_name))), CallStart(later, after_name)

    def _written(self, answer: Message) -> str:
        text = re.sub("|".join(IDS), ID, self._prober.answered(answer))
        return "".join(NUMBER if each in ("0", "1", "2") else each for each in atoms(text))

    def _last_turn(self, text: str) -> str:
        return self._end.split(text)[-1]

    def _answer_start(self, before: str) -> str:
        return self._without_reasoning(_after(self._header, self._last_turn(before)))

    def _without_reasoning(self, text: str) -> str:
        return text.rpartition(self._found.reasoning.closing)[2] if self._found.reasoning else text

    def _without_turn_end(self, text: str) -> str:
        if next_turn := TAG.match(self._header):
            text = text.partition(next_turn[0])[0]
        if self._end.search(text):
            return self._end.split(text)[0].rstrip()
        return text.rstrip().removesuffix(self._plain.partition(TEXT)[2].strip()).rstrip()


def _split(text: str, *words: str) -> list[str]:
    """What lies before, between and after them."""
    gaps = []
    for word in words:
        gaps.append(text[: (place := text.index(word))])
        text = text[place + len(word) :]
    return [*gaps, text]


def _after(start: str, text: str) -> str:
    if not text.startswith(start):
        raise ValueError(f"{text!r} does not start with {start!r}")
    return text.removeprefix(start)


def with_response_template(chat: ChatFormat, response_template: Mapping[str, Any]) -> ChatFormat:
    """Adds what the chat template did not show, where transformers' description gives it as plain text."""
    fields = response_template.get("fields")
    for name, field in fields.items() if isinstance(fields, dict) else ():
        opening, closing = (_marker(field, x) if isinstance(field, dict) else "" for x in ("open", "close"))
        if not (opening and closing):
            continue
        with suppress(ValueError):
            if name in ("reasoning_content", "reasoning", "thinking") and not chat.reasoning:
                chat = replace(chat, reasoning=ReasoningFormat(opening, closing))
            is_whole_call = '"function": "{content}"' in json.dumps(field.get("transform"))
            if name == "tool_calls" and field.get("content") == "json" and is_whole_call and not chat.calls:
                start, end = f'{opening}\n{{"name": "', f"}}\n{closing}"
                between = f"{end}\n{start}" if field.get("repeats") else None
                chat = replace(chat, calls=CallFormat((CallStart(start, '", "arguments": '),), between, end))
    return chat


def _marker(field: Mapping[str, Any], side: str) -> str:
    """Empty unless it is text, or a pattern for one text with optional whitespace around it."""
    if isinstance(text := field.get(side), str):
        return text.strip()
    found = _PLAIN_PATTERN.fullmatch(str(field.get(f"{side}_pattern") or ""))
    return re.sub(r"\\(.)", r"\1", found[1]).strip() if found else ""
