"""What verifying costs on this machine, by rows, by sequences and by the length of the context."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

Table = dict[int, dict[int, float]]  # seconds, by cached positions and then by rows
GUESS: Table = {0: {1: 1.0, 2: 1.1}}  # only a table's ratios matter
_NOISE = 0.06  # of a timing
_FAR = 1 << 20  # rows, to which a curve goes straight on

_Point = tuple[int, float]


@dataclass(frozen=True)
class SmallModelCosts:
    """Seconds, for a drafter that reads the text itself. They are 0 for any other."""

    step: float = 0.0
    prefill: float = 0.0  # a position


class Costs:
    """The table's lower convex hull, and the bulges above it that are more than noise.

    Experts make such a bulge: the first drafts bring in new ones, and later drafts mostly share them.
    `sequence` is what a row costs more if it is a sequence's first, which reads and writes recurrent state.
    With a `stretch`, each row after the first counts as that many: arithmetic has slowed beside memory.
    """

    def __init__(self, table: Table, drafter: SmallModelCosts | None = None, sequence: float = 0.0) -> None:
        self.table, self.drafter, self.sequence = table, drafter or SmallModelCosts(), sequence
        short, longest = table[0], max(table)
        hull = _lower_hull(points := sorted(short.items()))
        bulges = [each for left, right in pairwise(hull) for each in _bulges(points, left, right)]
        self._smooth, self._curve = _Curve(hull), _Curve(sorted(hull + bulges))
        # What a cached position adds to a sequence's first row, and to each row after it.
        added = [
            (rows, max(each - short[rows], 0) / max(longest, 1)) for rows, each in table[longest].items()
        ]
        self._first, self._further = added[0][1], max(_slope(added[0], added[-1]), 0.0)

    def plain(self, sequences: int, cached: int, stretch: float = 1.0) -> float:
        """A row for each sequence. `cached` is the sum of their lengths."""
        others = self.sequence * max(sequences - 1, 0)
        return self._curve.seconds(sequences, stretch) + others + self._first * cached

    def next_row(self, rows: int, cached: int, stretch: float = 1.0, run: int = 1) -> float:
        """The mean of the next `run` rows."""
        return self._curve.added(rows, stretch, run) + self._further * cached

    def next_rows(self, rows: int, cached: NDArray[np.int64], stretch: float = 1.0) -> NDArray[np.float64]:
        """The running total of one more row for each of those lengths."""
        curve = self._curve.through(np.arange(rows, rows + len(cached) + 1), stretch)
        return curve[1:] - curve[0] + self._further * cached.cumsum()

    def verifying(self, sequences: list[tuple[int, int]], stretch: float = 1.0) -> float:
        """What drafts add to a plain round, given each sequence's number of them and its length."""
        seconds, rows = self._curve.seconds, len(sequences) + sum([drafts for drafts, _ in sequences])
        attention = self._further * sum([drafts * cached for drafts, cached in sequences])
        return seconds(rows, stretch) - seconds(len(sequences), stretch) + attention

    def usual_row(self, rows: int) -> float:
        """As `next_row`, but averaged over a bulge."""
        return self._smooth.added(rows)


class _Curve:
    """Straight lines through the points, except that it never falls."""

    def __init__(self, points: list[_Point]) -> None:
        rising = list(zip(dict(points), accumulate(dict(points).values(), max), strict=True))
        slopes = [_slope(a, b) for a, b in pairwise(rising) for _ in range(a[0], b[0])]
        self._steps = list(zip(accumulate(slopes, initial=points[0][1]), slopes, strict=False))
        rising.append((_FAR, self.seconds(_FAR, 1.0)))
        self._rows, self._seconds = np.array(rising).T.copy()

    def seconds(self, rows: int, stretch: float) -> float:
        further = max(rows - 1, 0) * stretch
        seconds, slope = self._steps[whole := min(int(further), len(self._steps) - 1)]
        return seconds + slope * (further - whole)

    def through(self, rows: NDArray[np.int64], stretch: float) -> NDArray[np.float64]:
        return np.interp(rows * stretch + (1 - stretch), self._rows, self._seconds)

    def added(self, rows: int, stretch: float = 1.0, run: int = 1) -> float:
        return (self.seconds(rows + run, stretch) - self.seconds(rows, stretch)) / run


def _lower_hull(points: list[_Point]) -> list[_Point]:
    hull = list[_Point]()
    for point in points:
        while len(hull) > 1 and _slope(hull[-2], hull[-1]) >= _slope(hull[-1], point):
            hull.pop()
        hull.append(point)
    return hull


def _bulges(points: list[_Point], left: _Point, right: _Point) -> list[_Point]:
    """The point that is highest above the line between two others, and so on to either side of it."""
    heights = {
        each: each[1] / (left[1] + _slope(left, right) * (each[0] - left[0])) - 1
        for each in points
        if left[0] < each[0] < right[0]
    }
    if max(heights.values(), default=0) < _NOISE:
        return []
    peak = max(heights, key=heights.__getitem__)
    return [*_bulges(points, left, peak), peak, *_bulges(points, peak, right)]


def _slope(left: _Point, right: _Point) -> float:
    return (right[1] - left[1]) / (right[0] - left[0])
