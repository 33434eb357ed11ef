"""The grammar of a function's arguments, in the model's own notation and in any order."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from specc.runtime.artifact.chat_format import CallFormat, TaggedArguments
from specc.runtime.errors import SpeccError
from specc.runtime.text.argument_reader import PYTHON_WORDS
from specc.runtime.text.constraints import Function
from specc.runtime.text.grammar_limits import require_short_patterns
from specc.runtime.text.lark import Rules, one_of, quoted
from specc.runtime.text.markup import value_text
from specc.runtime.text.schemas import Schema, alternatives, listed_values, referred, type_of, types_of

# With free whitespace, a small model can write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMMA, _COLON = "/, ?/", "/: ?/"  # in calls, which some templates write without spaces
_INDENT = r"\n {0,40}"
_ESCAPES = {"json_allow_general_unicode_escapes": True}  # some templates write only ASCII
_MOST_TRACKED = 64  # properties: llguidance gives a rule that many bits
_DEFINITIONS = "$defs", "definitions"
_NOTES = {"title", "description", "default", "examples", "$schema", "$comment", "deprecated", *_DEFINITIONS}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_LIMITS = {
    *("pattern", "format", "minLength", "maxLength", "minItems", "maxItems", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minProperties", "maxProperties"),
}
_OTHER_CONSTRAINTS = {
    "patternProperties",
    "prefixItems",
    "uniqueItems",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
}


def json_rule(schema: Schema, is_strict: bool = True, **layout: Any) -> str:
    """Unless it is strict, a keyword that llguidance cannot enforce is passed over, as at OpenAI."""
    require_short_patterns(schema)
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT | layout | {"lenient": not is_strict}})


def without_limits(schema: Any) -> Any:
    """Only the types, the properties and the listed values. A property may have a keyword's name."""
    if isinstance(schema, list):
        return list(map(without_limits, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: each if key in ("const", "enum") else without_limits(each)
        for key, each in schema.items()
        if key != "patternProperties" and (key not in _LIMITS or isinstance(each, dict))
    }


class ArgumentGrammar:
    def __init__(self, rules: Rules, function: Function, form: CallFormat) -> None:
        self._rules, self._tags, self._is_strict = rules, form.tagged, bool(function.get("strict"))
        self._is_indented = form.is_indented
        self._comma, self._break = (
            (f"/,( |{_INDENT})?/", f"/{_INDENT}/?") if form.is_indented else (_COMMA, "")
        )
        self._root = {"type": "object", **(function.get("parameters") or {"properties": {}})}
        self._name = function["name"]

    def arguments(self) -> str:
        require_short_patterns(self._root)
        if not (tags := self._tags):
            # A part of a schema can be compiled alone only if it refers to nothing but definitions.
            text = json.dumps(self._root)
            is_divisible = text.count('"$ref": ') == sum(text.count(f'"$ref": "#/{x}/') for x in _DEFINITIONS)
            return self._json(self._root) if is_divisible and not self._is_strict else self._whole(self._root)
        schema = next(alternatives(self._root, self._root), {})
        self._require_enforceable(schema)
        first, later = map(self._rules.markup, (tags.first_key, tags.next_key))
        return self._members(schema, first, later, self._bare_key, lambda each: self._tagged(each, tags))

    def _members(
        self, schema: Schema, first: str, later: str, key: Callable[[Any], str], value: Callable[[Any], str]
    ) -> str:
        """Each property at most once. Others only if the schema asks for them, or declares none at all."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise SpeccError("its properties must be an object, and required a list")
        required = list(dict.fromkeys(each for each in required if isinstance(each, str)))
        names = list(dict.fromkeys([*required, *(x for x, each in properties.items() if each is not False)]))
        members = [self._rules.rule(f"{key(name)} {value(properties.get(name, True))}") for name in names]
        other = schema.get(
            "additionalProperties", "properties" not in schema or "patternProperties" in schema
        )
        repeated = [] if other is False else [self._rules.rule(f"{key(names)} {value(other)}")]
        if len(members) > _MOST_TRACKED:
            if self._is_strict:
                raise SpeccError(f"it is strict and has over {_MOST_TRACKED} properties; drop strict")
            members, required, repeated = [], [], members + repeated

        def define(name: str) -> str:
            options = ['""' + f" %if is_ones([0:{len(required)}])" * bool(required)]
            options += (f"{later} {x} {name}::set_bit({i}) %if bit_clear({i})" for i, x in enumerate(members))
            return f"{name}::_ : " + " | ".join(options + [f"{later} {x} {name}::_" for x in repeated])

        if not members:
            return f"({first} {one_of(repeated)} ({later} {one_of(repeated)})*)?" if repeated else '""'
        rest = self._rules.defined((later, len(required), *members, None, *repeated), define)
        starts = [f"{first} {each} {rest}::{1 << i:#x}" for i, each in enumerate(members)]
        starts += [f"{first} {each} {rest}::0x0" for each in repeated]
        return self._rules.rule(" | ".join(starts)) + "?" * (not required)

    def _bare_key(self, name: str | list[str]) -> str:
        """A list stands for any key that is not in it."""
        return quoted(name) if isinstance(name, str) else self._other_than("/[A-Za-z0-9_$@.-]{1,128}/", name)

    def _json_key(self, name: str | list[str]) -> str:
        if isinstance(name, str):
            return quoted(quoted(name))
        return self._other_than(r'/"[^"\\\x00-\x1f]*"/', list(map(quoted, name)))

    def _other_than(self, pattern: str, texts: list[str]) -> str:
        return self._rules.terminal(f"{pattern} & ~{one_of(map(quoted, texts))}" if texts else pattern)

    def _json(self, schema: Any) -> str:
        """llguidance keeps properties in their declared order, so plain objects are written out here."""
        keywords = schema.keys() - _NOTES if isinstance(schema, dict) else set()
        if keywords == {"$ref"}:
            target = referred(schema["$ref"], self._root)
            if isinstance(target, dict) and "properties" in target:
                return self._rules.defined((self._name, id(target)), lambda x: f"{x}: {self._json(target)}")
        if keywords == {"type", "items"} and schema["type"] == "array":
            return self._array(self._json(schema["items"]))
        if "properties" in keywords and keywords <= _OBJECT_KEYWORDS and types_of(schema) == ["object"]:
            members = self._members(
                schema, self._break, self._comma, self._json_key, lambda x: f"{_COLON} {self._json(x)}"
            )
            return self._rules.rule(f'"{{" {members} {self._break} "}}"')
        return self._whole(schema)

    def _whole(self, schema: Any) -> str:
        part = {key: x for key, x in schema.items() if key not in _NOTES} if isinstance(schema, dict) else {}
        if '"$ref": ' in json.dumps(part):
            part |= {key: self._root[key] for key in _DEFINITIONS if key in self._root}
        layout: dict[str, Any] = {
            "item_separator": self._comma.strip("/"),
            "key_separator": _COLON.strip("/"),
        }
        if self._is_indented and not {"object", "array"}.isdisjoint(types_of(part)):
            layout |= {"whitespace_flexible": True, "whitespace_pattern": _INDENT}
        return self._rules.rule(json_rule(part, self._is_strict, **layout, **_ESCAPES))

    def _array(self, item: str) -> str:
        return self._rules.rule(f'"[" ({self._break} {item} ({self._comma} {item})* {self._break})? "]"')

    def _typed(self, schema: Any) -> Iterator[tuple[Schema, str]]:
        """Each alternative, narrowed to each of its types."""
        for each in alternatives(schema, self._root):
            for name in types_of(each):
                values = listed_values(each)
                listed = {} if values is None else {"enum": [x for x in values if type_of(x) == name]}
                yield {**each, "type": name, **listed}, name

    def _tagged(self, schema: Any, tags: TaggedArguments) -> str:
        """All that follows a key."""
        markup, texts, values = self._rules.markup, [], []
        for each, name in self._typed(schema):
            if name != "string" or not tags.after_text:
                values.append(self._value(each, name, tags.quote))
            elif "enum" in each:
                listed = one_of(map(quoted, each["enum"]))
                texts.append(f"{listed} {markup(tags.after_text, is_exact=True)}")
            else:
                self._require_enforceable(each)
                texts.append(self._rules.through(tags.after_text.lstrip()))
        choices = [f"{markup(tags.before_text, is_exact=True)} {one_of(texts)}"] * bool(texts)
        before, after = (markup(each, is_exact=True) for each in (tags.before_value, tags.after_value))
        choices += [f"{before} {one_of(values)} {after}"] * bool(values)
        if not choices:
            raise SpeccError("one of its properties can have no value")
        return self._rules.rule(" | ".join(choices))

    def _value(self, schema: Schema, name: str, quote: str) -> str:
        rules = self._rules
        if name in ("boolean", "null"):
            words = list(map(json.dumps, schema.get("enum", [True, False] if name == "boolean" else [None])))
            return one_of(map(quoted, words + [key for key, each in PYTHON_WORDS.items() if each in words]))
        if not quote or name in ("integer", "number"):
            return self._whole(schema) if self._is_strict else self._json(schema)
        if "enum" in schema:
            return one_of(rules.markup(value_text(each, quote), is_exact=True) for each in schema["enum"])
        self._require_enforceable(schema)
        if name == "string":
            return f"{rules.markup(quote)} {rules.through(quote)}"
        if name == "array":
            return self._array(self._quoted(schema.get("items", True), quote))
        members = self._members(schema, "", _COMMA, self._bare_key, lambda x: f'":" {self._quoted(x, quote)}')
        return f'"{{" {members} "}}"'

    def _quoted(self, schema: Any, quote: str) -> str:
        def define(rule: str) -> str:
            return f"{rule}: {one_of(self._value(each, name, quote) for each, name in self._typed(schema))}"

        return self._rules.defined(
            (self._name, id(schema)) if isinstance(schema, dict) else ("any value",), define
        )

    def _require_enforceable(self, schema: Schema) -> None:
        if self._is_strict and (others := schema.keys() & (_LIMITS | _OTHER_CONSTRAINTS)):
            raise SpeccError(
                f"this model's notation for calls cannot enforce {min(others)}; drop it, or strict"
            )
