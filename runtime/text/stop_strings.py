"""Finding stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


class StopStrings:
    """Passes text through, except for an ending that may yet turn out to begin a stop string.

    The start of that ending only moves forward, so a character costs a few comparisons however much is held.
    They are made on UTF-8, because strings of different character widths compare slowly.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = tuple(sorted(stop.encode(errors="surrogatepass") for stop in stops))
        self._held = b""
        self.found = False

    def push(self, piece: str, *, may_stop: bool = True) -> str:
        """The text that is now safe to show. Once `found` is set, it ends where the stop string began."""
        if not self._stops:
            return piece
        text = self._held + piece.encode()
        # Only matches that end in the new piece count: earlier ones were let through on purpose.
        ends = range(len(self._held) + 1, len(text) + 1) if may_stop else ()
        if matched := [end for end in ends if text.endswith(self._stops, 0, end)]:
            self.found, self._held = True, b""
            starts = (
                end - len(stop) for end in matched for stop in self._stops if text.endswith(stop, 0, end)
            )
            return text[: min(starts)].decode()
        safe = 0
        while safe < len(text) and not self._begins_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe].decode()

    def flush(self) -> str:
        """What was held back, once no more text will come."""
        held, self._held = self._held, b""
        return held.decode()

    def _begins_a_stop(self, text: bytes) -> bool:
        place = bisect_left(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)


def partial_match(text: str, marker: str, first: int = 0) -> int:
    """Where the longest ending of `text` that could grow into a short `marker` starts."""
    start = text.find(marker[0], max(first, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
