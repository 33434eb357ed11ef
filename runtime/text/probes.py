"""Small conversations whose rendering shows what a chat template accepts, and how it writes an answer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from specc.runtime.artifact.chat_format import TemplateTraits
from specc.runtime.errors import SpeccError
from specc.runtime.text.chat_template import ChatTemplate, Message

# Words that no template holds. Keys are in alphabetical order, since some templates sort them.
QUESTION, TEXT, THOUGHT = "qzquestion", "qztext", "qzthought"
NAMES, KEYS, VALUES = ("qzfirst", "qzsecond"), ("qzkeya", "qzkeyb"), ("qzvaluea", "qzvalueb")
IDS = "qzcallid1", "qzcallid2"
USER = {"role": "user", "content": QUESTION}
ANSWER = {"role": "assistant", "content": TEXT}
THINKING = [{}, *({"enable_thinking": each, "thinking": each} for each in (True, False))]

_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "Any."} for key in KEYS},
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Any.", "parameters": _PARAMETERS}}
    for name in NAMES
]
_REASONING_KEYS = "reasoning_content", "reasoning", "thinking", "thought", "content"


def with_reasoning(message: Message, reasoning: str, key: str) -> dict[str, Any]:
    if key != "content":
        return {**message, key: reasoning}
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"] or ""}]
    return {**message, "content": parts}


class Prober:
    def __init__(self, template: ChatTemplate) -> None:
        self._template, self.traits = template, TemplateTraits()
        self._find_tools()  # first, since some templates fail without any
        if self.prompt([USER]):
            self._find_roles()
            self._find_calls()
            self._find_reasoning_key()

    def prompt(self, messages: Sequence[Message], **variables: Any) -> str:
        """Empty if the template refuses them."""
        ways: dict[str, Any] = {"variable": {"tools": _TOOLS}, "functions": {"functions": json.dumps(_TOOLS)}}
        tools = ways.get(self.traits.tools, {})
        try:
            return self._template.render(messages, tools | variables)
        except SpeccError:
            return ""

    def answered(self, answer: Message, **variables: Any) -> str:
        """All that follows the question."""
        return self.prompt([USER, answer], add_generation_prompt=False, **variables).rpartition(QUESTION)[2]

    def calling(self, *arguments: Mapping[str, Any], ids: Sequence[str] = IDS) -> dict[str, Any]:
        """An answer with a call for each set of arguments."""
        given = [json.dumps(each) if self.traits.arguments_as_text else each for each in arguments]
        calls = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": each}}
            for id_, name, each in zip(ids, NAMES, given, strict=False)
        ]
        return {"role": "assistant", "content": None if self.traits.null_content else "", "tool_calls": calls}

    def _note(self, **traits: Any) -> None:
        self.traits = replace(self.traits, **traits)

    def _shows(self, words: Sequence[str], *messages: Message, **variables: Any) -> bool:
        text = self.prompt(messages, **variables)
        return all(each in text for each in words)

    def _find_roles(self) -> None:
        first, second = ({"role": "system", "content": each} for each in VALUES)
        if not self._shows(VALUES[:1], first, USER):
            self._note(system="never")
        elif not (
            self._shows(VALUES, first, second, USER)
            and self._shows(VALUES, first, USER, ANSWER, second, USER)
        ):
            self._note(system="first")
        text = self.prompt([USER | {"content": [{"type": "text", "text": TEXT}]}])
        self._note(takes_parts=text.split() == self.prompt([USER | {"content": TEXT}]).split())

    def _find_tools(self) -> None:
        if self._shows(NAMES, USER, tools=_TOOLS):
            bare = [{"type": "function", "function": {"name": NAMES[0]}}]
            self._note(tools="variable", needs_descriptions=not self.prompt([USER], tools=bare))
        elif self._shows(NAMES, {"role": "system", "content": TEXT, "tools": json.dumps(_TOOLS)}, USER):
            self._note(tools="system")
        elif self._shows(NAMES, USER, functions=json.dumps(_TOOLS)):
            self._note(tools="functions")

    def _find_calls(self) -> None:
        arguments, before, writing = {KEYS[0]: VALUES[0]}, self.traits, []
        for as_text, is_null in ((False, False), (True, False), (False, True), (True, True)):
            self._note(arguments_as_text=as_text, null_content=is_null)
            text = self.answered(self.calling(arguments))
            if NAMES[0] in text and VALUES[0] in text:
                # A template that expects text prints a dict as Python does.
                writing.append((repr(arguments) in text, as_text, is_null, self.traits))
        self.traits = replace(min(writing)[-1], writes_calls=True) if writing else before
        if writing:
            self._note(short_ids=not self.answered(self.calling(arguments, ids=["call_" + "0" * 24])))
            self._note(writes_several_calls=NAMES[1] in self.answered(self.calling(arguments, arguments)))
        count = 1 + (self.traits.writes_several_calls or not writing)
        results = [{"role": "tool", "tool_call_id": IDS[i], "content": VALUES[i]} for i in range(count)]
        # A template that knows nothing of tools may print any role, but its model has never read that one.
        if writing or self.traits.tools != "never":
            asking = self.calling(*[{}] * count) if writing else ANSWER
            self._note(writes_results=self._shows(VALUES[:count], USER, asking, *results))
            system = {"role": "system", "content": THOUGHT}
            is_possible = self.traits.writes_results and self.traits.system != "never"
            if is_possible and not self._shows([THOUGHT], system, USER, asking, *results):
                self._note(system="asked")

    def _find_reasoning_key(self) -> None:
        answers = [ANSWER, *[self.calling({})] * self.traits.writes_calls]
        for key in _REASONING_KEYS[: None if self.traits.takes_parts else -1]:
            texts = [self.answered(with_reasoning(each, THOUGHT, key), **THINKING[1]) for each in answers]
            if any(THOUGHT in each and repr(THOUGHT) not in each for each in texts):
                self._note(reasoning_key=key)
                return
