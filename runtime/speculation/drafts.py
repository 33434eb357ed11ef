"""The drafts that a round left for a sequence, and how far their stated chances can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from specc.runtime.artifact.tables import ODDS_COLUMNS, Origin

# Plain integers, since a flag's operators are slow.
CHAIN, COPIED = int(Origin.CHAIN), int(Origin.COPY_BESIDE | Origin.COPY_ALONE)
RECYCLED = int(Origin.TABLE_BESIDE | Origin.TABLE_ALONE)
FORCED = 2 * int(max(Origin))  # by a grammar. The host adds such drafts, so no artifact knows this origin.
EVEN_ODDS = {column.name.lower(): 1.0 for column in ODDS_COLUMNS.values()}
_FACTORS = {
    origin: [column.name.lower() for bit, column in ODDS_COLUMNS.items() if origin & bit.value]
    for origin in range(2 * FORCED)
}
_MEMORY, _LEAST_EVIDENCE = 0.995, 3.0
_ODDS_RANGE = 1e-6, 20.0


@dataclass(slots=True)
class Drafts:
    """Likeliest first, so that a parent comes before its children."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # an earlier draft, or -1 for the anchor
    confidences: list[float] = field(default_factory=list)  # given the parent
    origins: list[int] = field(default_factory=list)

    def survivals(self) -> list[float]:
        chances = [1.0]
        for parent, confidence in zip(self.parents, self.confidences, strict=True):
            chances.append(chances[parent + 1] * confidence)
        return chances[1:]

    def laid_out(self, count: int) -> tuple[list[int], list[int] | None, int]:
        """The first drafts with the drafter's chain ahead, their parents as rows, and that chain's length.

        Row 0 is the anchor's. If all the drafts form one path, there are no parents.
        """
        for origin in self.origins[:count]:
            if not origin & CHAIN:
                break
        else:
            return self.tokens[:count], None, count
        order = [i for i in range(count) if self.origins[i] & CHAIN]
        length = len(order)
        order += [i for i in range(count) if not self.origins[i] & CHAIN]
        rows = {draft: row for row, draft in enumerate([-1, *order])}
        parents = [-1, *(rows[self.parents[i]] for i in order)]
        return [self.tokens[i] for i in order], None if parents == [*range(-1, count)] else parents, length

    def judged(self, committed: Sequence[int]) -> list[tuple[int, bool]]:
        """Each draft whose parent was right, verified or not, and whether it was right too."""
        verdicts, depths = [], {-1: 0}
        for draft, parent in enumerate(self.parents):
            if (depth := depths.get(parent, len(committed))) < len(committed):
                verdicts.append((draft, is_right := self.tokens[draft] == committed[depth]))
                if is_right:
                    depths[draft] = depth + 1
        return verdicts


NO_DRAFTS = Drafts()


class Calibration:
    """Factors on the odds of each origin. The graph applies them, and verdicts correct them."""

    def __init__(self) -> None:
        self.odds, self._evidence = dict(EVEN_ODDS), dict.fromkeys(EVEN_ODDS, _LEAST_EVIDENCE)

    def learn(self, drafts: Drafts, verdicts: Sequence[tuple[int, bool]]) -> None:
        """A Newton step on the likelihood for each, with old evidence fading."""
        for draft, is_right in verdicts:
            chance = drafts.confidences[draft]
            for i in _FACTORS[drafts.origins[draft]]:
                self._evidence[i] = evidence = max(
                    self._evidence[i] * _MEMORY + chance * (1 - chance), _LEAST_EVIDENCE
                )
                odds = self.odds[i] * math.exp((is_right - chance) / evidence)
                self.odds[i] = min(max(odds, _ODDS_RANGE[0]), _ODDS_RANGE[1])
