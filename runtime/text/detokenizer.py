"""Text from ids that arrive one at a time."""

from collections.abc import Sequence
from itertools import islice

from specc.runtime.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_LONGEST_CHARACTER = 4  # bytes, so also tokens
_LONGEST_WINDOW = 32


class Detokenizer:
    """Decodes a short window of ids, so that a token costs the same however long the output is.

    A token's text can depend on the one before it (leading spaces) and on those after it (a character
    split into bytes). So the window begins with ids whose text is already sent, and replacement
    characters at its end are held back until it is known that nothing completes them.

    The text continues that of `prompt`: together they are the decoding of all the ids.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._window: list[int] = []
        self._context = 0  # ids of the window that come before its last character boundary
        self._sent = 0  # characters of the window's text that were returned
        self._held_of_prompt = 0  # replacement characters
        for token_id in self._ending(prompt):
            self.push(token_id)
        self._held_of_prompt = len(tokenizer.decode(self._window)[self._sent :])

    def push(self, token_id: int) -> str:
        """The text that this token settles, which may be none."""
        if not self._tokenizer.has_text(token_id):
            return ""
        self._window.append(token_id)
        text = self._tokenizer.decode(self._window)
        if not text.endswith(_REPLACEMENT):
            piece = text[self._sent :]
            self._slide(self._window[self._context :], held=0)
        elif len(self._window) > _LONGEST_WINDOW:
            # No boundary in sight, but only the last character can still change.
            piece = text[self._sent : -1]
            self._slide(self._window[-_LONGEST_CHARACTER:], held=1)
        else:
            piece = text.rstrip(_REPLACEMENT)[self._sent :]
            self._sent += len(piece)
        return self._without_prompt(piece)

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        piece = self._tokenizer.decode(self._window)[self._sent :]
        self._sent += len(piece)
        return self._without_prompt(piece)

    def _ending(self, prompt: Sequence[int]) -> list[int]:
        """Its last few ids, from the start of a character: one stray byte spoils a run of fallback bytes."""
        ids = list(islice(filter(self._tokenizer.has_text, reversed(prompt)), 2 * _LONGEST_CHARACTER))[::-1]
        for start in range(len(ids)):
            for count in range(1, min(_LONGEST_CHARACTER, len(ids) - start) + 1):
                text = self._tokenizer.decode(ids[start : start + count])
                if not text.startswith(_REPLACEMENT) or (count > 1 and text == _REPLACEMENT):
                    return ids[start:]
        return ids

    def _without_prompt(self, piece: str) -> str:
        """A character that the prompt began belongs to the output only if the output completes it."""
        while self._held_of_prompt and piece:
            if piece.startswith(_REPLACEMENT):
                piece, self._held_of_prompt = piece[1:], self._held_of_prompt - 1
            else:
                self._held_of_prompt = 0
        return piece

    def _slide(self, window: list[int], held: int) -> None:
        self._window = window
        self._context = 0 if held else len(window)
        self._sent = len(self._tokenizer.decode(window)) - held
