"""Reading text that arrives in pieces, with coroutines that wait wherever the next piece could matter."""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from specc.runtime.artifact.chat_format import ID, NUMBER
from specc.runtime.text.markup import MAX_SPACE, atoms
from specc.runtime.text.stop_strings import partial_match

_T = TypeVar("_T")
Reading = Generator[None, None, _T]

NAME = "<\0name>"  # in markup, the place of a function's name
_SPACE = rf"\s{{0,{MAX_SPACE}}}+"
_HOLES = {NAME: r"(?P<name>[\w.-]{1,128}+)", ID: r"[\w-]{1,64}+", NUMBER: r"\d{1,8}+"}


class Markup(NamedTuple):
    whole: re.Pattern[str]
    begun: re.Pattern[str]  # matches if the text runs out before it can be told


@lru_cache(1024)
def markup(text: str) -> Markup:
    """It may follow whitespace, and any may stand for its own. It is short, so waiting for it is cheap."""
    whole, begun = _SPACE, _SPACE
    for atom in atoms(" ".join(text.split())):
        if atom == " ":
            whole, begun = whole + _SPACE, begun + _SPACE
        elif atom in _HOLES:
            whole, begun = f"{whole}{_HOLES[atom]}(?=(?s:.))", rf"{begun}(?:{_HOLES[atom]}|\Z)"
        else:
            whole += re.escape(atom)
            begun += "".join(rf"(?:{re.escape(each)}|\Z)" for each in atom)
    return Markup(re.compile(whole if text.strip() else ""), re.compile(begun + r"\Z"))


@lru_cache(256)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")


class Scanner:
    """Nothing that it returns depends on where the pieces end, and it holds back only a bounded tail."""

    def __init__(self) -> None:
        self._text, self._at, self._dropped, self.is_last = "", 0, 0, False

    @property
    def position(self) -> int:
        """In the whole text."""
        return self._dropped + self._at

    def feed(self, text: str, is_last: bool) -> None:
        self._text, self._at, self._dropped = self._text[self._at :] + text, 0, self.position
        self.is_last = is_last

    def skip(self, count: int) -> None:
        self._at += count

    def peek(self, count: int = 1) -> Reading[str]:
        """Shorter only at the end."""
        while len(self._text) - self._at < count and not self.is_last:
            yield
        return self._text[self._at : self._at + count]

    def match(self, text: str) -> Reading[re.Match[str] | None]:
        """Finds `markup(text)` here, without passing it."""
        pattern = markup(text)
        while not (found := pattern.whole.match(self._text, self._at)) and not self.is_last:
            if not self.is_begun(text):
                break
            yield
        return found

    def is_begun(self, text: str) -> bool:
        return bool(markup(text).begun.match(self._text, self._at))

    def take(self, *texts: str) -> Reading[str | None]:
        """Passes the longest of these that is here, and returns it."""
        for text in sorted(texts, key=lambda each: -len(each.strip())):
            if found := (yield from self.match(text)):
                self.skip(len(found[0]))
                return text
        return None

    def take_exactly(self, text: str) -> Reading[bool]:
        for count in range(1, len(text) + 1):
            if (yield from self.peek(count)) != text[:count]:
                return False
        self.skip(len(text))
        return True

    def run(self, pattern: re.Pattern[str], sink: Callable[[str], object]) -> Reading[None]:
        """Passes a run of one class of characters."""
        while True:
            if found := pattern.match(self._text, self._at):
                sink(found[0])
                self._at = found.end()
            if self._at < len(self._text) or self.is_last:
                return
            yield

    def until(self, markers: Sequence[str], sink: Callable[[str], object]) -> Reading[str]:
        """Passes the text before the first of these, and returns which. At the end it returns none."""
        pattern = _any_of(tuple(markers))
        while True:
            text, start = self._text, self._at
            end = len(text)
            if not self.is_last:
                end = min([end, *(partial_match(text, each, start) for each in markers)])
            found = pattern.search(text, start)
            if is_found := bool(found and found.start() <= end):
                assert found
                end = found.start()
            if end > start:
                sink(text[start:end])
            self._at = end
            if is_found or self.is_last:
                return found[0] if found else ""
            yield
