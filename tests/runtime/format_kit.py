"""Chats over any template, with a tokenizer of bytes, and a model that says just what it is told to."""

import json
import re
from functools import cache
from itertools import groupby

from scripted import byte_tokenizer
from tokenizers import AddedToken

from specc.runtime.options import Limits, parse_options
from specc.runtime.text.chat_template import ChatTemplate
from specc.runtime.text.grammar_limits import GrammarTrials
from specc.runtime.text.prompt_encoder import PromptEncoder
from specc.runtime.text.tokenizer import Tokenizer
from specc.runtime.text.turns import TurnMaker

QUESTION = [{"role": "user", "content": "Plan my trip."}]
_TURNS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|turn|>{{ m.role }}\n\n"
    "{% if m.role == 'assistant' %}ANSWER{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n\n{% endif %}"
)
_CALLS = "{% for c in m.tool_calls or [] %}{% set f = c.function %}CALL{% endfor %}"
_MEMBERS = "{% for k, v in f.arguments.items() %}MEMBER{% endfor %}"
_VALUE = (
    "{% macro value(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}:{{ value(x) }}{{ ',' * (not loop.last) }}{% endfor %}{{ '}' }}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _template(call, member="", thought="<mind>{{ m.reasoning_content }}</mind>"):
    answer = "{% if m.reasoning_content %}" + thought + "{% endif %}{{ m.content }}" + _CALLS
    return _TURNS.replace("ANSWER", answer).replace(
        "CALL", call.replace("@", _MEMBERS.replace("MEMBER", member))
    )


# No published model writes these, so nothing in specc can know them.
TEMPLATES = {
    "json": _template('<use>{"tool": "{{ f.name }}", "with": {{ f.arguments | tojson }}}</use>'),
    "xml": _template(
        "<use name={{ f.name }}>@</use>",
        "<arg {{ k }}>{{ '\n' }}{{ v if v is string else v | tojson }}{{ '\n' }}</arg>",
    ),
    "quoted": _VALUE + _template("<use>{{ f.name }}{{ value(f.arguments) }}</use>"),
    "python": _template("<use>{{ f.name }}(@)</use>", "{{ k }}={{ v | tojson }}{{ ', ' * (not loop.last) }}"),
    "channel": (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|from|>{{ m.role }}"
        "{% if m.role != 'assistant' %}<|says|>{{ m.content }}<|over|>{% else %}"
        "{% if m.thinking %}<|on|>aside<|says|>{{ m.thinking }}<|over|><|from|>assistant{% endif %}"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        " to={{ f.name }}<|on|>work json<|says|>{{ f.arguments | tojson }}"
        "{% else %}<|on|>reply<|says|>{{ m.content }}{% endif %}</s>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|from|>assistant{% endif %}"
    ),
}
SPECIAL = re.findall(r"<\|\w+\|>|</?\w+>", "".join(TEMPLATES.values()))
_TRIALS = cache(GrammarTrials)  # one process for all


class Chats:
    def __init__(self, source, special=(), ends=(), words=(), tool_format=None, missing_rows=0):
        backend = byte_tokenizer([each.encode() for each in words])
        backend.add_tokens([AddedToken(each, special=True) for each in dict.fromkeys([*ends, *special])])
        self.tokenizer, self.words = Tokenizer(backend), words
        self.template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"})
        end_ids = tuple(dict.fromkeys(map(backend.token_to_id, ["</s>", *ends])))
        self.limits = Limits(backend.get_vocab_size() - missing_rows, 1 << 16, 7, 15, end_ids, True)
        self.maker = TurnMaker(PromptEncoder(self.tokenizer, self.template, self.limits), tool_format)
        self.maker.vocabulary._trials = _TRIALS()

    def turn(self, messages=QUESTION, **options):
        return self.maker.turn(messages, parse_options({"max_tokens": 9999} | options, self.limits))

    def prompt(self, messages=QUESTION, **options):
        return self.tokenizer._backend.decode(
            self.turn(messages, **options).prompt, skip_special_tokens=False
        )

    def ids(self, text):
        """A word of the vocabulary is a single token."""
        for number, word in enumerate(self.words):
            if word in text:
                before, _, after = text.partition(word)
                return [*self.ids(before), 258 + number, *self.ids(after)]
        return self.tokenizer.encode(text, add_special_tokens=False)

    def refused_at(self, text, messages=QUESTION, **options):
        """None if the grammar allows the text and then an end. Else the text from the refused token on."""
        ids = [*self.ids(text), self.limits.end_ids[-1]]
        count = self.turn(messages, **options).generations()[0].request.grammar.advance(ids)
        rest = self.tokenizer._backend.decode(ids[count:-1], skip_special_tokens=False)
        return None if count == len(ids) else rest

    def shown(self, text, messages=QUESTION, **options):
        """What a parser is given, if the model writes the text."""
        (generation,) = self.turn(messages, **options).generations()
        generation.request.token_ids = [*self.ids(text), self.limits.end_ids[-1]]
        generation.read(len(generation.request.token_ids), "stop")
        return generation.result.text


def events_of(parser, pieces):
    """With neighbouring texts joined, and a call as its name."""
    events = [event for piece in pieces for event in parser.push(piece)] + parser.push("", is_last=True)
    joined = []
    for kind, run in groupby(events, lambda event: event[0]):
        values = [value for _, value in run]
        joined += [(kind, each.name) for each in values] if kind == "call" else [(kind, "".join(values))]
    return joined


def meaning(events):
    """The reasoning, the content and the calls."""
    reasoning, content = (
        "".join(x for kind, x in events if kind == each) for each in ("reasoning", "content")
    )
    names, arguments = ([x for kind, x in events if kind == each] for each in ("call", "arguments"))
    return reasoning.strip(), content.strip(), list(zip(names, map(json.loads, arguments), strict=True))
