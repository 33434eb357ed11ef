"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text through, except for an ending that may yet turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def push(self, piece: str, *, may_stop: bool = True) -> str:
        """The text that is now safe to show. Once `found` is set, it ends where the stop string began."""
        text = self._held + piece
        if may_stop:
            # Only matches that end in the new piece count: earlier ones were let through on purpose.
            starts = [text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops]
            if matches := [start for start in starts if start >= 0]:
                self.found, self._held = True, ""
                return text[: min(matches)]
        safe = min((partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back, once no more text will come."""
        held, self._held = self._held, ""
        return held


def partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
