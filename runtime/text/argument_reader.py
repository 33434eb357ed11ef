"""Turns a call's arguments into JSON text as they are written, whatever their notation."""

import json
import re
from collections.abc import Callable

from specc.runtime.artifact.chat_format import TaggedArguments
from specc.runtime.text.markup import atoms, common_start
from specc.runtime.text.scanner import Reading, Scanner
from specc.runtime.text.schemas import Schema, argument_types, type_of

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
_SPACES, _WORD = re.compile(r"\s+"), re.compile(r"[\w.+-]+")


class ArgumentReader:
    """Its methods return False if the text ended or broke off. Under the grammar only a limit does that."""

    def __init__(self, scanner: Scanner, write: Callable[[str], object]) -> None:
        self._scanner, self._write = scanner, write

    def value(self, quote: str = "") -> Reading[bool]:
        """JSON, or with a `quote` the notation that has it around strings and none around keys."""
        scanner, brackets, last = self._scanner, list[str](), ""
        while True:
            yield from scanner.run(_SPACES, self._write if brackets else len)
            if quote and (yield from scanner.take_exactly(quote)):
                if not (yield from self._text(quote)):
                    return False
                last = '"'
            elif quote and brackets[-1:] == ["{"] and last in "{," and (yield from scanner.peek()) != "}":
                last = '"'
                yield from self._string(":")
            elif (last := (yield from scanner.peek())) == '"':
                if not (yield from self._json_string()):
                    return False
            elif last in ("{", "[") or (brackets and last in ("}", "]", ",", ":")):
                scanner.skip(1)
                self._write(last)
                brackets += [last] * (last in "{[")
                del brackets[len(brackets) - (last in "}]") :]
            else:
                word = list[str]()
                yield from scanner.run(_WORD, word.append)
                if not word:
                    return False
                self._write(PYTHON_WORDS.get(whole := "".join(word), whole))
            if not brackets:
                return True

    def tagged(self, tags: TaggedArguments, parameters: Schema, endings: list[str]) -> Reading[bool]:
        """Stops before one of the `endings`."""
        scanner, opening, before = self._scanner, tags.first_key, ""
        self._write("{")
        while True:
            for ending in filter(str.strip, endings):
                if (yield from scanner.match(ending)):
                    self._write("}")
                    return True
            if (yield from scanner.take(opening)) is None or not (yield from scanner.peek()):
                is_whole = not all(map(str.strip, endings))  # then nothing need follow the last argument
                self._write("}" * is_whole)
                return is_whole
            if not (yield from self._argument(tags, parameters, before)):
                return False
            opening, before = tags.next_key, ", "

    def _argument(self, tags: TaggedArguments, parameters: Schema, before: str) -> Reading[bool]:
        scanner, pieces = self._scanner, list[str]()
        yield from scanner.until([key_end(tags)], pieces.append)
        if (taken := (yield from scanner.take(tags.before_text, tags.before_value))) is None:
            return False
        key = "".join(pieces).strip()
        self._write(f"{before}{json.dumps(key, ensure_ascii=False)}: ")
        types = {"string"} if taken == tags.before_text else set()
        if tags.before_text == tags.before_value:
            types = argument_types(parameters, key)
        if "string" not in types or not tags.after_text:
            return (yield from self.value(tags.quote)) and (
                yield from scanner.take(tags.after_value)
            ) is not None
        yield from scanner.take_exactly(taken[len(taken.rstrip()) :])
        if types == {"string"}:
            return (yield from self._text(tags.after_text))
        pieces = []
        scanner.skip(len(found := (yield from scanner.until(_ends(tags.after_text), pieces.append))))
        self._write(_typed("".join(pieces), types))
        return bool(found)

    def _text(self, closing: str) -> Reading[bool]:
        found = yield from self._string(*_ends(closing))
        self._scanner.skip(len(found))
        return bool(found)

    def _string(self, *ends: str) -> Reading[str]:
        self._write('"')
        found = yield from self._scanner.until(
            ends, lambda x: self._write(json.dumps(x, ensure_ascii=False)[1:-1])
        )
        self._write('"' * bool(found))
        return found

    def _json_string(self) -> Reading[bool]:
        scanner, found, count = self._scanner, "\\", 1
        while found == "\\":  # each turn passes the opening quote, or an escape
            self._write(passed := (yield from scanner.peek(count)))
            scanner.skip(len(passed))
            found, count = (yield from scanner.until(('"', "\\"), self._write)), 2
        scanner.skip(len(found))
        self._write(found)
        return bool(found)


def key_end(tags: TaggedArguments) -> str:
    return atoms(common_start(tags.before_text, tags.before_value).strip() or tags.before_value.strip())[0]


def _ends(closing: str) -> list[str]:
    """The whitespace before it is the markup's, if it is there."""
    return [closing, closing.lstrip()]


def _typed(text: str, types: set[str]) -> str:
    """Bare text that may be a string is one, unless it reads as a value of another type that is allowed."""
    try:
        value = json.loads(PYTHON_WORDS.get(text, text))
        if type_of(value) in (types | {"integer"} if "number" in types else types) - {"string"}:
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        pass
    return json.dumps(text, ensure_ascii=False)
