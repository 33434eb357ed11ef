"""Writing a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Hashable, Iterable

from specc.runtime.artifact.chat_format import ID, NUMBER
from specc.runtime.errors import SpeccError
from specc.runtime.text.grammar import Vocabulary

MAX_GRAMMAR_BYTES = 4 << 20
ANY_TEXT = "/(?s:.*)/"
_HOLES = {ID: "/[A-Za-z0-9_-]{1,40}/", NUMBER: "/[0-9]{1,4}/"}
# llguidance's lexer never backs up, so markup is cut where JSON's own lexemes are: a rival may be JSON.
_LEXEME = re.compile(rf'({re.escape(ID)}|{re.escape(NUMBER)}|[ \n]*\n[ \n]*|[{{}}]|"\w+"|[:,] )')


class Rules:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._lines, self._names = vocabulary, list[str](), dict[Hashable, str]()
        self._size = 0  # of all the rules that were asked for, which references can multiply

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, options: str = "") -> str:
        return self.defined((body, options), lambda name: f"{name}{options}: {body}")

    def terminal(self, body: str) -> str:
        return self.defined((body, "terminal"), lambda name: f"{name.upper()}: {body}").upper()

    def defined(self, key: tuple[Hashable, ...], define: Callable[[str], str]) -> str:
        """A rule's name. `define` is called once for a key, and may ask for that key again."""
        self._size += len(key[0]) if isinstance(key[0], str) else 0
        if self._size > MAX_GRAMMAR_BYTES:
            raise SpeccError("its grammar is too large; refer to fewer or shorter definitions")
        if key not in self._names:
            self._names[key] = f"r{len(self._names)}"
            self._lines.append(define(self._names[key]))
        return self._names[key]

    def markup(self, text: str, is_exact: bool = False) -> str:
        """Unless it is exact, a line break may be left out or be a little longer."""
        pieces = []
        for part in self._vocabulary.split(text):
            if isinstance(part, int):
                pieces.append(f"<[{part}]>")
                continue
            for each in filter(None, _LEXEME.split(part)):
                is_loose = "\n" in each and each.isspace() and not is_exact
                pieces.append(
                    rf"/[ \n]{{1,{len(each) + 1}}}/?" if is_loose else _HOLES.get(each, quoted(each))
                )
        return " ".join(pieces) or '""'

    def through(self, marker: str) -> str:
        """Any text, up to and with the marker."""
        first, *rest = self._vocabulary.split(marker)
        lead = first if isinstance(first, str) else ""
        text = f"{ANY_TEXT} {quoted(lead)}" if lead else ANY_TEXT
        if lead and not rest:
            return self.rule(self.terminal(text), "[lazy]")
        # The marker's first special token ends the text. A parser would also stop where it is spelled out.
        text = self.terminal(f"({text}) & ~({ANY_TEXT} {quoted(marker)} {ANY_TEXT})")
        return f"{text} {self.markup(marker.removeprefix(lead), is_exact=True)}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def one_of(choices: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"
