"""From a prompt and its options to what answers it: ids, a grammar and a parser."""

import json
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from specc.runtime.engine.generation import Generation
from specc.runtime.errors import OptionError, SpeccError
from specc.runtime.options import Options
from specc.runtime.text.events import Call, Event
from specc.runtime.text.grammar import Constraint, Vocabulary
from specc.runtime.text.grammar_limits import require_short_patterns
from specc.runtime.text.parsing import (
    CALL_END,
    CALL_START,
    MARKERS,
    THINK_END,
    THINK_START,
    Parser,
    prompt_ending,
)
from specc.runtime.text.prompt_encoder import PromptEncoder

_SPACE = r"/[ \n]{1,2}/?"
# With free whitespace, a small model can write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write <tool_call>
{{"name": its name, "arguments": a JSON object}}
</tool_call>"""


class TurnMaker:
    def __init__(self, encoder: PromptEncoder, tool_format: str | None = None) -> None:
        self.encoder, self.vocabulary = encoder, Vocabulary(encoder.tokenizer, encoder.limits)
        self.template = encoder.template.source if encoder.template else ""
        is_llama = CALL_START not in self.template and "ipython" in self.template
        self.tool_format = tool_format or ("llama" if is_llama else "hermes")
        self.tokenizer = encoder.tokenizer and encoder.tokenizer.showing(MARKERS)
        self.notice: str | None = None

    def turn(self, prompt: Any, options: Options) -> "Turn":
        if options.continue_final_message:
            raise OptionError("continue_final_message is not supported", "continue_final_message")
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping)):
            return Turn(self, self.encoder.encode(prompt, options), options, False)
        messages, tools = list(map(_message, prompt)), list(options.tool_use.tools)
        if "tools" not in self.template:
            _write_tools_in(messages, tools if options.tool_use.functions else [])
        elif tools:
            options = replace(options, chat_template_kwargs={**options.chat_template_kwargs, "tools": tools})
        return Turn(self, self.encoder.encode(messages, options), options, True)


class AnswerParser(Parser):
    def push(self, text: str, is_last: bool = False) -> list[Event]:  # type: ignore[override]
        events: list[Any] = []
        for kind, value in super().push(text, is_last):
            if kind == "call":
                events.append((kind, Call(f"call_{uuid.uuid4().hex[:24]}", value["name"])))
                kind, value = "arguments", value["arguments"]
            events.append((kind, value))
        return events


@dataclass
class Turn:
    maker: TurnMaker
    prompt: list[int]
    options: Options
    is_chat: bool

    def parser(self) -> AnswerParser:
        names = {each["name"] for each in self.options.tool_use.functions}
        return AnswerParser(self._ending().endswith(THINK_START), names, self.maker.tool_format)

    def generations(self, count: int = 1) -> list[Generation]:
        maker, generations = self.maker, []
        for choice, grammar in enumerate(self._grammars(count)):
            request = self.options.request(self.prompt, maker.encoder.limits.context)
            request.sampling, request.grammar = replace(request.sampling, choice=choice), grammar
            tokenizer = maker.tokenizer if self.is_chat else maker.encoder.tokenizer
            generations.append(Generation(request, tokenizer, self.options, self.is_chat))
        return generations

    def _ending(self) -> str:
        tokenizer = self.maker.tokenizer
        return prompt_ending(tokenizer, self.prompt) if tokenizer and self.is_chat else THINK_END

    def _grammars(self, count: int) -> list[Constraint] | list[None]:
        vocabulary, rule, ending = self.maker.vocabulary, self.options.output_rule, self._ending()
        lark, awaited = self._lark()
        if not lark:
            return [None] * count
        option = rule.option if rule and not self.options.tool_use.is_required else "tools"
        try:
            scout, *matchers = vocabulary.matchers(lark, option, 1 + count)
        except SpeccError as error:
            raise OptionError(str(error), option) from error
        may_reason = not ending.endswith((THINK_START, THINK_END)) and THINK_START in self.maker.template
        opening = vocabulary.id_of(THINK_START) if may_reason else None
        awaited = [THINK_END] * ending.endswith(THINK_START) + awaited
        return [Constraint(vocabulary, each, scout, awaited, THINK_END, opening) for each in matchers]

    def _lark(self) -> tuple[str, list[str]]:
        use, rule, vocabulary = self.options.tool_use, self.options.output_rule, self.maker.vocabulary
        if rule and rule.option != "json_schema":
            raise OptionError(f"{rule.option} is not supported", rule.option)
        answer = _json(rule.value, True) if rule and not use.is_required else None
        rules, starts, awaited = [], [], []
        if use.functions:
            key = "parameters" if self.maker.tool_format == "llama" else "arguments"
            for i, each in enumerate(use.functions):
                head = json.dumps(f'{{"name": "{each["name"]}", "{key}": ')
                schema = {"type": "object"} | (each.get("parameters") or {"additionalProperties": False})
                rules += [
                    f'call{i}: {head} arguments{i} "}}"',
                    f"arguments{i}: {_json(schema, bool(each.get('strict')))}",
                ]
            rules.append("call: " + " | ".join(f"call{i}" for i in range(len(use.functions))))
            is_free = not (use.is_required or answer)
            if self.maker.tool_format == "llama":
                starts = ["call", *[r"/[^{\s](?s:.*)/"] * is_free]
            else:
                opening, awaited = vocabulary.terminal(CALL_START), [CALL_START] * is_free
                rules.append(f"rest: {_SPACE} call {_SPACE} {vocabulary.terminal(CALL_END)}")
                starts = [
                    f"{'' if awaited else opening} rest" + f" ({_SPACE} {opening} rest)*" * use.is_parallel
                ]
        if answer:
            rules, starts = [*rules, f"answer: {answer}"], [*starts, "answer"]
        space = "" if awaited else _SPACE
        return "\n".join([f"start: {space} ({' | '.join(starts)})", *rules]) if starts else "", awaited


def _json(schema: dict[str, Any], is_strict: bool) -> str:
    require_short_patterns(schema)
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": not is_strict}})


def _message(given: Mapping[str, Any]) -> dict[str, Any]:
    content = given.get("content") or ""
    return {key: each for key, each in given.items() if each is not None} | {
        "role": "system" if given["role"] == "developer" else given["role"],
        "content": content if isinstance(content, str) else "\n".join(each["text"] for each in content),
    }


def _write_tools_in(messages: list[dict[str, Any]], tools: list[Any]) -> None:
    for message in messages:
        for call in message.pop("tool_calls", []):
            message["content"] += (
                f"{CALL_START}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CALL_END}"
            )
        if message["role"] == "tool":
            message |= {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if tools:
        text = _INSTRUCTIONS.format(tools="\n".join(json.dumps(each, ensure_ascii=False) for each in tools))
        own = messages.pop(0)["content"] + "\n\n" if messages[0]["role"] == "system" else ""
        messages.insert(0, {"role": "system", "content": own + text})
