"""What verifying costs on this machine, by rows and by the length of the context."""

import json
import os
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import Block, Rounds

FORMAT_VERSION = 1
_ROWS, _LONG_ROWS, _LONG_CONTEXT = (1, 2, 4, 6, 8, 10, 12, 16, 24, 32, 64), (1, 8), 2048
_LEAST_ROWS_TO_EXTEND = 512  # on a device that holds so many, 64 rows may still cost as little as one
_LEAST_SWEEPS, _MOST_SWEEPS, _SECONDS = 3, 15, 2.0

Table = dict[int, dict[int, float]]  # seconds, by cached positions and then by rows
GUESS: Table = {0: {1: 1.0, 2: 1.1}}  # only a table's ratios matter


class Costs:
    """The table's lower convex hull, so that each row costs at least what the one before it did.

    With a `stretch`, each row after the first counts as that many: arithmetic has slowed beside memory.
    """

    def __init__(self, table: Table) -> None:
        short, longest, hull = table[0], max(table), list[tuple[int, float]]()
        for rows, seconds in sorted(short.items()):
            while len(hull) > 1 and _slope(hull[-2], hull[-1]) >= _slope(hull[-1], (rows, seconds)):
                hull.pop()
            hull.append((rows, seconds))
        slopes = [max(_slope(a, b), 0.0) for a, b in pairwise(hull) for _ in range(a[0], b[0])]
        self._steps = list(zip(accumulate(slopes, initial=short[1]), slopes, strict=False))
        # What a cached position adds to a sequence's first row, and to each row after it.
        added = [
            (rows, max(each - short[rows], 0) / max(longest, 1)) for rows, each in table[longest].items()
        ]
        self._first, self._further = added[0][1], max(_slope(added[0], added[-1]), 0.0)

    def plain(self, sequences: int, cached: int, stretch: float = 1.0) -> float:
        """A row for each sequence. `cached` is the sum of their lengths."""
        return self._seconds(sequences, stretch) + self._first * cached

    def next_row(self, rows: int, cached: int, stretch: float = 1.0) -> float:
        added = self._seconds(rows + 1, stretch) - self._seconds(rows, stretch)
        return added + self._further * cached

    def _seconds(self, rows: int, stretch: float) -> float:
        further = max(rows - 1, 0) * stretch
        seconds, slope = self._steps[whole := min(int(further), len(self._steps) - 1)]
        return seconds + slope * (further - whole)


def _slope(left: tuple[int, float], right: tuple[int, float]) -> float:
    return (right[1] - left[1]) / (right[0] - left[0])


def measure(rounds: Rounds, page: int) -> Table:
    """A few timings of each size, on one page that stands for all of a sequence's."""
    pages = [page] * rounds.plan.pages_per_sequence
    room = len(pages) * rounds.page_size - rounds.max_drafts - 1
    sizes = [(0, rows) for rows in _ROWS if rows <= max(room, 2)]
    if room >= _ROWS[-1] and rounds.max_rows >= _LEAST_ROWS_TO_EXTEND:
        most = min(rounds.plan.max_scored, rounds.max_sequences * _ROWS[-1])
        sizes += [(0, 1 << bits) for bits in range(_ROWS[-1].bit_length(), most.bit_length())]
    if room > 2 * _ROWS[-1]:
        sizes += [(min(room - _LONG_ROWS[-1], _LONG_CONTEXT), rows) for rows in _LONG_ROWS]
    request, sweeps, deadline = Request([0], 1), list[list[float]](), time.monotonic() + _SECONDS

    def seconds(cached: int, rows: int) -> float:
        each = min(rows, _ROWS[-1])
        rounds.run([Block(request, pages, cached, [0] * each, scored=each)] * (rows // each))
        return rounds.seconds

    while len(sweeps) < (_MOST_SWEEPS if time.monotonic() < deadline else _LEAST_SWEEPS):
        sweeps.append([seconds(*size) for size in sizes])
    table = defaultdict[int, dict[int, float]](dict)
    for (cached, rows), typical in zip(sizes, _without_drift(sweeps), strict=True):
        table[cached][rows] = typical
    return dict(table)


def _without_drift(sweeps: list[list[float]]) -> list[float]:
    """Medians, once each sweep is scaled to the same pace. A minimum would record a size's luck."""
    paces = np.median(sweeps / np.median(sweeps, axis=0), axis=1, keepdims=True)
    return np.median(sweeps / paces, axis=0).tolist()


def stored(key: str, rounds: Rounds, page: int) -> Table:
    """`key` names the program and the machine. A file that cannot be read or written costs a measurement."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (it never raises)
    path = Path(os.environ.get("SPECC_CACHE") or Path(home, "specc"), "costs", f"{key}.json")
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        saved = json.loads(path.read_bytes())
        table = {int(at): {int(n): float(x) for n, x in row.items()} for at, row in saved["seconds"].items()}
        is_sound = all(
            0 < n <= rounds.max_rows and 0 < x < 1e6 for row in table.values() for n, x in row.items()
        )
        if saved["format_version"] == FORMAT_VERSION and is_sound:
            Costs(table).next_row(1, 0)
            return table
    table = measure(rounds, page)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump({"format_version": FORMAT_VERSION, "seconds": table}, file)
        Path(file.name).replace(path)
    return table
