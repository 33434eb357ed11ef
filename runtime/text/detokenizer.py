"""Text from ids that arrive one at a time."""

from specc.runtime.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_LONGEST_CHARACTER = 4  # bytes, so also tokens
_LONGEST_WINDOW = 32


class Detokenizer:
    """Decodes a short window of ids, so that a token costs the same however long the output is.

    A token's text can depend on the one before it (leading spaces) and on those after it (a character
    split into bytes). So the window begins with ids whose text is already sent, and replacement
    characters at its end are held back until it is known that nothing completes them.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._window: list[int] = []
        self._context = 0  # ids of the window that come before its last character boundary
        self._sent = 0  # characters of the window's text that were returned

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
        return piece

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        piece = self._tokenizer.decode(self._window)[self._sent :]
        self._sent += len(piece)
        return piece

    def _slide(self, window: list[int], held: int) -> None:
        self._window = window
        self._context = 0 if held else len(window)
        self._sent = len(self._tokenizer.decode(window)) - held
