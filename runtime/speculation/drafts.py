"""The drafts that a round left for a sequence, and how far their stated chances can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

# The bits of a draft's origin. After the first, each has a factor on the odds, in this order.
CHAIN, _FIRST, _RIVAL, _COPY_BESIDE, _COPY_ALONE, _ASIDE = (1 << bit for bit in range(6))
EVEN_ODDS = (1.0,) * 5
COPIED = _COPY_BESIDE | _COPY_ALONE
_FACTORS = {origin: [i for i in range(len(EVEN_ODDS)) if origin & 2 << i] for origin in range(2 * _ASIDE)}
_MEMORY, _LEAST_EVIDENCE = 0.995, 3.0
_ODDS_RANGE = 1e-6, 20.0


@dataclass(frozen=True)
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
        order = [i for i in range(count) if self.origins[i] & CHAIN]
        length = len(order)
        if length == count:
            return self.tokens[:count], None, count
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


class Calibration:
    """Factors on the odds of each origin. The graph applies them, and verdicts correct them."""

    def __init__(self) -> None:
        self.odds, self._evidence = list(EVEN_ODDS), [_LEAST_EVIDENCE] * len(EVEN_ODDS)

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
