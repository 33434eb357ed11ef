"""A sequence's drafts, revised by its grammar. Like any drafts, they change only the speed."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from specc.runtime.engine.request import Grammar
from specc.runtime.speculation.drafts import CHAIN, FORCED, Drafts

_ANCHOR = -1


class _Candidate(NamedTuple):
    token: int
    confidence: float
    origin: int
    source: int | None  # its number among the drafter's drafts


def guided(drafts: Drafts, grammar: Grammar, most: int, is_tree: bool, least_chance: float) -> Drafts:
    """Drops the drafts that the grammar forbids, adds the tokens that it forces, and keeps the likeliest.

    Looking past a draft copies the matcher, so one whose chance is below `least_chance` stays a leaf.
    """
    kept, frontier = Drafts(), list[tuple[float, int, tuple[int, ...], _Candidate]]()

    def grow(parent: int, source: int | None, path: tuple[int, ...], chance: float) -> None:
        candidates = sorted(_candidates(drafts, grammar, source, path), key=lambda each: -each.confidence)
        for each in candidates[: None if is_tree else 1]:
            heapq.heappush(frontier, (-chance * each.confidence, parent, (*path, each.token), each))

    grow(_ANCHOR, _ANCHOR, (), 1.0)
    while frontier and len(kept.tokens) < most:
        negated_chance, parent, path, best = heapq.heappop(frontier)
        kept.tokens.append(best.token)
        kept.parents.append(parent)
        kept.confidences.append(best.confidence)
        kept.origins.append(best.origin)
        if -negated_chance >= least_chance and len(kept.tokens) < most:
            grow(len(kept.tokens) - 1, best.source, path, -negated_chance)
    return kept


def _candidates(
    drafts: Drafts, grammar: Grammar, source: int | None, path: tuple[int, ...]
) -> Iterator[_Candidate]:
    """For the place after `path`, which is the drafter's draft `source`. No two have the same token."""
    own: dict[int, _Candidate] = {}
    for i, (token, parent) in enumerate(zip(drafts.tokens, drafts.parents, strict=True)):
        if parent == source and grammar.allows(path, token):
            own.setdefault(token, _Candidate(token, drafts.confidences[i], drafts.origins[i], i))
    left = 1.0
    if forced := grammar.forced(path):
        token, chance = forced
        _, confidence, origin, twin = own.pop(token, _Candidate(token, 0.0, 0, None))
        # If it is on the drafter's chain it stays so, because the drafter has cached that.
        yield _Candidate(token, max(chance, confidence), FORCED | origin & CHAIN, twin)
        left -= chance
    yield from (each._replace(confidence=min(each.confidence, left)) for each in own.values() if left)
