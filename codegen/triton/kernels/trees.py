"""Collecting candidates, and choosing the drafts among them. References: ops.trees."""

import triton
import triton.language as tl

from specc.codegen.triton.kernels import recycling
from specc.codegen.triton.kernels.bookkeeping import drafts_wanted, longest_match, of_each
from specc.codegen.triton.kernels.common import PARENT, POSITION, ROW_WIDTH, SEQUENCE, SLOT, places
from specc.ir.ops.round import trees
from specc.runtime.artifact import tables
from specc.runtime.artifact.tables import Origin, Outcome, Sampling

_CANDIDATES, _PER_STEP = map(tl.constexpr, (tables.CANDIDATES, trees.PER_STEP))
_SUREST, _ALONE, _BESIDE = map(tl.constexpr, (trees.SUREST, trees.ALONE, trees.BESIDE))
_COUNT, _ANCHOR, _, _, _DRAFTED, _ABSORBED, _PROPOSED = (tl.constexpr(int(each)) for each in Outcome)
_MIN_SURVIVAL, _FIRST_ODDS, _RIVAL_ODDS, _BESIDE_ODDS, _ALONE_ODDS, _ASIDE_ODDS, *_TABLE_ODDS = (
    tl.constexpr(int(each)) for each in list(Sampling)[Sampling.MIN_SURVIVAL :]
)
_TABLE_BESIDE_ODDS, _TABLE_ALONE_ODDS = _TABLE_ODDS
_CHAIN, _FIRST, _RIVAL, _COPY_BESIDE, _COPY_ALONE, _ASIDE, _TABLE_BESIDE, _TABLE_ALONE = (
    tl.constexpr(int(each)) for each in Origin
)
_DISCOUNT, _RECALLED = map(tl.constexpr, (trees.TABLE_BESIDE, trees.RECALLED))


@triton.jit
def step_rows(
    rows: tl.tensor,
    count: tl.tensor,
    history: tl.tensor,
    outcome: tl.tensor,
    live: tl.tensor,
    candidates: tl.tensor,
    chances: tl.tensor,
    pages: tl.tensor,
    options: tl.tensor,
    step: tl.tensor,
    STEPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """`candidates` and the three after it point at each sequence's row."""
    is_due = (drafts_wanted(outcome, live) > step) & (of_each(outcome, live, _DRAFTED) == step)
    positions, lengths = of_each(outcome, live, _ANCHOR) + step, is_due.to(tl.int32)
    if step > 0:
        trunk, least = tl.full([live.shape[0]], 1, tl.float32), tl.load(options + _MIN_SURVIVAL, is_due, 0.0)
        for before in tl.static_range(STEPS - 2):
            trunk *= tl.load(chances + before * _PER_STEP, tl.where(before + 1 < step, is_due, False), 1.0)
        lengths *= 0
        for lane in tl.static_range(LANES):
            survival = trunk * tl.load(chances + (step - 1) * _PER_STEP + lane, is_due, 0.0)
            is_due &= survival >= least
            if lane > 0:
                is_due &= survival > 0
            token = tl.load(candidates + (step - 1) * _PER_STEP + lane, is_due, 0)
            tl.store(history + places(pages, positions + lane, is_due), token, is_due)
            lengths += is_due.to(tl.int32)
    starts = tl.cumsum(lengths, 0) - lengths
    for lane in tl.static_range(LANES):
        row = rows + (starts + lane) * ROW_WIDTH
        tl.store(row + SEQUENCE, tl.arange(0, live.shape[0]), lane < lengths)
        tl.store(row + POSITION, positions, lane < lengths)
        tl.store(row + SLOT, positions + lane, lane < lengths)
        tl.store(row + PARENT, -1, lane < lengths)
    tl.store(count, tl.sum(lengths))


@triton.jit
def append_candidates(
    outcome: tl.tensor,
    candidates: tl.tensor,
    chances: tl.tensor,
    options: tl.tensor,
    row: tl.tensor,
    tokens: tl.tensor,
    probabilities: tl.tensor,
    confidence: tl.tensor,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    ABSORBED: tl.constexpr,
) -> None:
    """The first four point at the sequence's rows, and the rest at the step's."""
    position, ranks, stated = tl.load(row + POSITION), tl.arange(0, WIDTH), tl.load(confidence)
    lane, stated = tl.load(row + SLOT) - position, tl.where(stated > 0, tl.minimum(stated, _SUREST), 0.0)
    odds, nodes = stated * tl.load(options + _FIRST_ODDS), step * _PER_STEP + lane * _CANDIDATES + ranks
    chance = odds / (odds + 1 - stated)
    shares = tl.load(probabilities + ranks) / tl.maximum(1 - tl.load(probabilities), 1 - _SUREST)
    others = (1 - chance) * tl.minimum(shares * tl.load(options + _RIVAL_ODDS), 1.0)
    tl.store(candidates + nodes, tl.load(tokens + ranks))
    aside = tl.where(lane > 0, tl.minimum(tl.load(options + _ASIDE_ODDS), 1.0), 1.0)
    tl.store(chances + nodes, tl.where(ranks == 0, chance, others) * aside)
    tl.store(outcome + _DRAFTED, step + 1, lane == 0)
    if ABSORBED:
        tl.store(outcome + _ABSORBED, position + 1, lane == 0)


@triton.jit
def _of(values: tl.tensor, is_it: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(is_it, values, 0))


@triton.jit
def _join_recalled(
    tokens: tl.tensor,
    parents: tl.tensor,
    chances: tl.tensor,
    origins: tl.tensor,
    parent: tl.tensor,
    suggested: tl.tensor,
    odds: tl.tensor,
    fresh: tl.tensor,
    options: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each suggestion has a node from `fresh` on, and its odds go to the first child with its token."""
    nodes, lanes = tl.arange(0, tokens.shape[0]), tl.arange(0, odds.shape[0])
    children = (parents == parent) & (chances > 0)
    is_beside = tl.max((children & (nodes < WIDTH)).to(tl.int32)) > 0
    factor = tl.where(
        is_beside, tl.load(options + _TABLE_BESIDE_ODDS) / _DISCOUNT, tl.load(options + _TABLE_ALONE_ODDS)
    )
    odds *= factor * tl.maximum(1 - _of(chances, children), 0.0)
    is_own = (nodes[:, None] == fresh + lanes[None, :]) & (odds > 0)[None, :]
    own = tl.max(tl.where(is_own, suggested[None, :], -1), 1)
    tokens, parents = tl.where(own >= 0, own, tokens), tl.where(own >= 0, parent, parents)
    children |= own >= 0
    is_same = children[:, None] & (tokens[:, None] == suggested[None, :])
    owners = tl.min(tl.where(is_same, nodes[:, None], tokens.shape[0]), 0)
    added = tl.sum(tl.where(nodes[:, None] == owners[None, :], odds[None, :], 0.0), 1)
    origins = tl.where(own >= 0, 0, origins)
    origins += tl.where(added > chances, tl.where(is_beside, _TABLE_BESIDE, _TABLE_ALONE), 0)
    return tokens, parents, tl.where(children, (chances + added) / (1 + tl.sum(odds)), chances), origins


@triton.jit
def grow_tree(
    drafts: tl.tensor,
    draft_parents: tl.tensor,
    confidences: tl.tensor,
    draft_origins: tl.tensor,
    outcome: tl.tensor,
    candidates: tl.tensor,
    given: tl.tensor,
    pages: tl.tensor,
    options: tl.tensor,
    history: tl.tensor,
    table: tl.tensor,
    size: tl.tensor,
    ENTRIES: tl.constexpr,
    WIDTH: tl.constexpr,
    MOST: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For one sequence. Its nodes stay in registers."""
    nodes, last = tl.arange(0, NODES), tl.load(outcome + _ANCHOR)
    tokens, chances = (
        tl.load(candidates + nodes, nodes < WIDTH, 0),
        tl.load(given + nodes, nodes < WIDTH, 0.0),
    )
    steps, is_chain = nodes // _PER_STEP, nodes % _PER_STEP == 0
    parents = tl.where(steps > 0, (steps - 1) * _PER_STEP + nodes % _PER_STEP // _CANDIDATES, -1)
    origins = tl.where(nodes % _CANDIDATES == 0, _FIRST, _RIVAL) + tl.where(is_chain, _CHAIN, 0)
    origins += tl.where(nodes % _PER_STEP >= _CANDIDATES, _ASIDE, 0)
    count, above = tl.load(outcome + _DRAFTED), steps - 1
    numbers = tl.where(is_chain & (steps < count), steps, -1)
    if (size > 0) & (tl.load(outcome + _COUNT) > 0):
        length, source = longest_match(history, pages, last, last, BLOCK)
        node = last * 0 - 1
        for depth in range(tl.where(length > 0, size, 0)):
            token = tl.load(history + places(pages, source + depth % (last + 1 - source), last >= 0))
            children, matched = (parents == node) & (chances > 0), (length + depth).to(tl.float32)
            is_beside = tl.max(children.to(tl.int32)) > 0
            odds = tl.where(
                is_beside,
                tl.load(options + _BESIDE_ODDS) * (matched * matched / _BESIDE),
                tl.load(options + _ALONE_ODDS) * (matched / _ALONE),
            )
            weight, same = (
                odds / (odds + 1),
                tl.min(tl.where(children & (tokens == token), nodes, WIDTH + depth)),
            )
            is_fresh = (nodes == same) & (same >= WIDTH)
            tokens, parents = tl.where(is_fresh, token, tokens), tl.where(is_fresh, node, parents)
            chances = tl.where(children, chances * (1 - weight), chances) + tl.where(
                nodes == same, weight, 0.0
            )
            origins = tl.where(is_fresh, 0, origins)
            origins += tl.where(nodes == same, tl.where(is_beside, _COPY_BESIDE, _COPY_ALONE), 0)
            node = same
        survivals, count, numbers = tl.zeros([NODES], tl.float32), count * 0, nodes * 0 - 1
        above, chosen, best = numbers, last * 0 - 1, tl.full([], 1, tl.float32)
        # The last tokens of the chosen node's path, and the two before each open node's own.
        newest = recycling.text_at(history, pages, last, last >= 0)
        second = recycling.text_at(history, pages, last - 1, last >= 0)
        third = recycling.text_at(history, pages, last - 2, last >= 0)
        seconds, thirds, marks = numbers, numbers, recycling.recent_marks(history, pages, last)
        while (count < size) & (best > 0):
            suggested, their_odds = recycling.recalled(table, marks, newest, second, third, ENTRIES)
            if tl.max(their_odds) > 0:
                fresh = WIDTH + MOST + count * _RECALLED
                tokens, parents, chances, origins = _join_recalled(
                    tokens, parents, chances, origins, chosen, suggested, their_odds, fresh, options, WIDTH
                )
            is_child = parents == chosen
            survivals, above = (
                tl.where(is_child, best * chances, survivals),
                tl.where(is_child, count - 1, above),
            )
            seconds, thirds = tl.where(is_child, newest, seconds), tl.where(is_child, second, thirds)
            best = tl.max(survivals)
            chosen = tl.min(tl.where(survivals == best, nodes, NODES))
            is_chosen = nodes == tl.where(best > 0, chosen, -1)
            newest, second, third = _of(tokens, is_chosen), _of(seconds, is_chosen), _of(thirds, is_chosen)
            numbers, survivals = tl.where(is_chosen, count, numbers), tl.where(is_chosen, 0.0, survivals)
            count += (best > 0).to(tl.int32)
    # The lanes past the nodes clear the places that no draft takes.
    is_spare = (nodes >= NODES - MOST) & (NODES - 1 - nodes >= count)
    at, mask = tl.where(is_spare, NODES - 1 - nodes, numbers), is_spare | (numbers >= 0)
    tl.store(drafts + at, tl.where(is_spare, 0, tokens), mask)
    tl.store(draft_parents + at, tl.where(is_spare, 0, above), mask)
    tl.store(confidences + at, tl.where(is_spare, 0.0, chances), mask)
    tl.store(draft_origins + at, tl.where(is_spare, 0, origins), mask)
    tl.store(outcome + _PROPOSED, count)
