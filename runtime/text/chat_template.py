"""Hugging Face chat templates, rendered in a sandbox without transformers."""

import itertools
import json
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from specc.runtime.errors import SpeccError

Message = Mapping[str, Any]

# A small request can multiply both: templates compare messages in pairs, and repeat a variable for each.
MAX_LOOP_STEPS, MAX_CHARACTERS = 1 << 22, 64 << 20
_STEPS = "loop steps"  # no template can spell this name


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self.source = source
        self._special_tokens = {name: text for name, text in special_tokens.items() if text is not None}
        self._compiled: jinja2.Template | None = None
        self._names = set[str]()

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The conversation as the model reads it, up to where its answer begins or goes on."""
        if variables.get("continue_final_message"):
            return self._unfinished(messages, {**variables, "continue_final_message": False})
        defaults: dict[str, Any] = {"add_generation_prompt": True, "tools": None, "documents": None}
        defaults["datetime"] = datetime.now().strftime("%b %d %Y")  # llama.cpp gives templates this
        try:
            # Late, so that raw prompts work even if it is broken, and under no lock that a fork could strand.
            self._compiled = self._compiled or self._compile()
            given = {**defaults, **self._special_tokens, **variables, "messages": messages}
            return _joined(self._compiled.generate(given | {_STEPS: itertools.count(1)}))
        except Exception as error:  # a template is a program, and can fail in any way
            cause = " ".join(str(error).split())
            raise SpeccError(
                f"the chat template failed: {cause}; mend the messages or use raw text"
            ) from error

    def reads(self, variable: str) -> bool:
        try:
            self._compiled = self._compiled or self._compile()
        except jinja2.TemplateError:  # `render` says what is wrong
            return False
        return variable in self._names

    def _unfinished(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """A mark after the last message's text shows where to cut, and keeps its last spaces untrimmed."""
        mark, content = f"mark{secrets.randbits(64)}", messages[-1]["content"]
        if isinstance(content, list):
            content = [*content[:-1], {**content[-1], "text": content[-1].get("text", "") + mark}]
        last = {**messages[-1], "content": content + mark if isinstance(content, str) else content}
        text = self.render([*messages[:-1], last], {**variables, "add_generation_prompt": False})
        if mark not in text:
            raise SpeccError("the chat template leaves the last message out, so it cannot be continued")
        return text.partition(mark)[0]

    def _compile(self) -> jinja2.Template:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
        environment.filters["counted"] = _counted
        environment.filters["own"] = jinja2.pass_context(lambda _, items: _OwnList(items))
        tree = _OwnLists().visit(environment.parse(self.source))
        self._names = {each.name for each in tree.find_all(nodes.Name)}
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
        return environment.from_string(tree.set_environment(environment))


class _OwnList(list[Any]):
    """One that the template made, and so may change. What it was given stays as it is."""


class _OwnLists(NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "own", [], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_own_change = isinstance(obj, _OwnList) and attr in ("append", "pop")
        return is_own_change or super().is_safe_attribute(obj, attr, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares the type)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


@jinja2.pass_context
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item, step in zip(items, context[_STEPS], strict=False):
        if step > MAX_LOOP_STEPS:
            raise jinja2.TemplateError(f"its loops take over {MAX_LOOP_STEPS} steps")
        yield item


def _joined(pieces: Iterable[str]) -> str:
    kept, length = [], 0
    for piece in pieces:
        kept.append(piece)
        if (length := length + len(piece)) > MAX_CHARACTERS:
            raise jinja2.TemplateError(f"it writes over {MAX_CHARACTERS} characters")
    return "".join(kept)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
