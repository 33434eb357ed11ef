"""What verifying costs on this machine, by rows and by the length of the context."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

Table = dict[int, dict[int, float]]  # seconds, by cached positions and then by rows
GUESS: Table = {0: {1: 1.0, 2: 1.1}}  # only a table's ratios matter


@dataclass(frozen=True)
class SmallModelCosts:
    """Seconds, for a drafter that reads the text itself. They are 0 for any other."""

    step: float = 0.0
    prefill: float = 0.0  # a position


class Costs:
    """The table's lower convex hull, so that each row costs at least what the one before it did.

    With a `stretch`, each row after the first counts as that many: arithmetic has slowed beside memory.
    """

    def __init__(self, table: Table, drafter: SmallModelCosts | None = None) -> None:
        self.table, self.drafter = table, drafter or SmallModelCosts()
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
