"""Ops that collect a drafter's candidates a step at a time, and choose the drafts among them.

A step has a lane for the newest draft of the chain, and more for its best rivals. Each lane gives
`CANDIDATES` tokens. So candidate `(step, lane, rank)` follows candidate `(step - 1, 0, lane)`.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from specc.ir.op import RowBound, op
from specc.ir.ops.model.cache import places
from specc.ir.ops.round.drafting import longest_match
from specc.ir.ops.round.recycling import ORDERS, recalled
from specc.ir.types import Type
from specc.runtime.artifact.tables import (
    CANDIDATES,
    STEP_LANES,
    Origin,
    Outcome,
    Row,
    Sampling,
    SequenceField,
)

PER_STEP = STEP_LANES * CANDIDATES
SUREST = 0.9999  # so that odds can still move a confidence
# The odds that a copy of n tokens goes on are n / ALONE.
# Beside a drafter, a short copy says little: there they are n^2 / BESIDE.
ALONE, BESIDE = 2.0, 32.0
TABLE_BESIDE = 4.0  # the draft table's odds are that much lower beside a drafter
RECALLED = ORDERS * CANDIDATES  # the most tokens that the table gives for one place


@op(lambda outcome, steps: (outcome.integers(steps * PER_STEP), outcome.floats(steps * PER_STEP)))
def no_candidates(outcome: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Room for each sequence's candidates, and for the chance of each given its parent."""
    shape = len(outcome), steps * PER_STEP
    return torch.zeros(shape, dtype=torch.int32), torch.zeros(shape)


def _step_type(history: Type, outcome: Type, *rest: Type | int) -> tuple[Type, Type]:
    return history, Type(f"step{rest[-2]}", outcome.capacity * STEP_LANES, len(Row), "int32")


def _step_bound(*arguments: Any) -> RowBound:
    return RowBound({"sequences": 1, "growing": STEP_LANES - 1}, steps=arguments[-2] + 1, is_often_empty=True)


@op(_step_type, updates={0: 0}, row_bound=_step_bound)
def step_rows(
    history: Tensor,
    outcome: Tensor,
    candidates: Tensor,
    chances: Tensor,
    page_table: Tensor,
    sampling: Tensor,
    step: int,
    lanes: int,
) -> tuple[Tensor, Tensor]:
    """A row for each lane that is likely enough to be worth a step, with its token put in the history."""
    rows, before = [], (step - 1) * PER_STEP
    for sequence, fields in enumerate(outcome.tolist()):
        if not (fields[Outcome.COUNT] and fields[Outcome.DRAFTED] == step < fields[Outcome.DRAFT_STEPS]):
            continue
        position, least = fields[Outcome.ANCHOR] + step, sampling[sequence, Sampling.MIN_SURVIVAL]
        for lane in range(lanes if step else 1):
            if step:
                survival = chances[sequence, :before:PER_STEP].prod() * chances[sequence, before + lane]
                if survival < least or (lane and not survival):
                    break
                slot = places(page_table, sequence, torch.tensor(position + lane))
                history.view(-1)[slot] = candidates[sequence, before + lane]
            rows.append([sequence, position, position + lane, -1])
    return history, torch.tensor(rows, dtype=torch.int32).view(-1, len(Row))


@op(lambda *types: types[:3], updates={0: 0, 1: 1, 2: 2})
def append_candidates(
    outcome: Tensor,
    candidates: Tensor,
    chances: Tensor,
    rows: Tensor,
    tokens: Tensor,
    probabilities: Tensor,
    confidences: Tensor,
    sampling: Tensor,
    step: int,
    absorbed: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """A row's first token has its confidence, at the sequence's odds. The others share what that leaves.

    With `absorbed`, the chain's entries in the drafter's cache hold for as long as their tokens do.
    """
    for row, (sequence, position, slot, _) in enumerate(rows.tolist()):
        first, options = step * PER_STEP + (slot - position) * CANDIDATES, sampling[sequence]
        stated = confidences[row, 0].nan_to_num(0.0).clamp(0, SUREST)
        odds = stated * options[Sampling.FIRST_ODDS]
        chance = odds / (odds + 1 - stated)
        shares = probabilities[row, 1:] / (1 - probabilities[row, 0]).clamp(min=1 - SUREST)
        others = (1 - chance) * (shares * options[Sampling.RIVAL_ODDS]).clamp(max=1)
        aside = options[Sampling.ASIDE_ODDS].clamp(max=1) if slot != position else 1
        candidates[sequence, first : first + tokens.shape[1]] = tokens[row]
        chances[sequence, first : first + tokens.shape[1]] = torch.cat([chance[None], others]) * aside
        if slot == position:
            outcome[sequence, Outcome.DRAFTED] = step + 1
            if absorbed:
                outcome[sequence, Outcome.ABSORBED] = position + 1
    return outcome, candidates, chances


def _tree_type(outcome: Type, *rest: Any) -> tuple[Type, ...]:
    most = rest[-2]
    return (
        outcome,
        outcome.integers(most),
        outcome.integers(most),
        outcome.floats(most),
        outcome.integers(most),
    )


@op(_tree_type, updates={0: 0})
def grow_tree(
    outcome: Tensor,
    candidates: Tensor,
    chances: Tensor,
    history: Tensor,
    page_table: Tensor,
    sequences: Tensor,
    sampling: Tensor,
    most: int,
    table: Tensor | None = None,  # older artifacts have none
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The drafts, their parents (-1 for the anchor), their chances given those, and their origins.

    A sequence that asks for no tree gets its chain. Otherwise what followed the longest earlier copy of
    its text joins the candidates, and the likeliest paths come first: every prefix is the best of its size.
    The anchor, and each node as it is chosen, gets more children from the draft table.
    """
    drafts, parents, origins = torch.zeros(3, len(outcome), most, dtype=torch.int32)
    confidences = torch.zeros(len(outcome), most)
    for sequence, fields in enumerate(outcome.tolist()):
        nodes = _Nodes(candidates[sequence], chances[sequence], most * (1 + RECALLED))
        size, chosen = int(sequences[sequence, SequenceField.TREE_SIZE]), []
        if not size:
            chosen = list(range(0, fields[Outcome.DRAFTED] * PER_STEP, PER_STEP))
        elif fields[Outcome.COUNT]:
            text = history.view(-1)[places(page_table, sequence, torch.arange(fields[Outcome.ANCHOR] + 1))]
            nodes.join_copy(text.tolist(), size, sampling[sequence])
            chosen = nodes.likeliest(size, table, text.tolist(), sampling[sequence])
        for i, node in enumerate(chosen):
            drafts[sequence, i], confidences[sequence, i] = nodes.tokens[node], nodes.chances[node]
            parents[sequence, i] = [-1, *chosen].index(int(nodes.parents[node])) - 1
            origins[sequence, i] = nodes.origins[node]
        outcome[sequence, Outcome.PROPOSED] = len(chosen)
    return outcome, drafts, parents, confidences, origins


class _Nodes:
    """One sequence's candidates, and after them room for a copied path and for the draft table's tokens."""

    def __init__(self, candidates: Tensor, chances: Tensor, room: int) -> None:
        self.tokens, self.chances = (
            torch.cat([each, each.new_zeros(room)]) for each in (candidates, chances)
        )
        self._first_copied, numbers = len(candidates), torch.arange(len(self.tokens))
        steps, lanes = numbers // PER_STEP, numbers % PER_STEP // CANDIDATES
        self.parents = torch.where(steps > 0, (steps - 1) * PER_STEP + lanes, -1)
        self.origins = torch.where(numbers % CANDIDATES == 0, Origin.FIRST.value, Origin.RIVAL.value)
        self.origins += (numbers % PER_STEP == 0) * Origin.CHAIN.value + (lanes > 0) * Origin.ASIDE.value

    def join_copy(self, text: list[int], count: int, options: Tensor) -> None:
        (length, source), parent = longest_match(text), -1
        for depth in range(count if length else 0):
            text.append(token := text[source + depth])
            children, matched = (self.parents == parent) & (self.chances > 0), length + depth
            odds, origin = options[Sampling.ALONE_ODDS] * (matched / ALONE), Origin.COPY_ALONE
            if children.any():
                odds, origin = options[Sampling.BESIDE_ODDS] * (matched**2 / BESIDE), Origin.COPY_BESIDE
            weight, same = odds / (odds + 1), (children & (self.tokens == token)).nonzero()
            self.chances[children] *= 1 - weight
            node = int(same[0]) if len(same) else self._first_copied + depth
            if not len(same):
                self.tokens[node], self.parents[node], self.origins[node] = token, parent, 0
            self.chances[node] += weight
            self.origins[node] += origin.value
            parent = node

    def join_recalled(
        self, parent: int, suggestions: Iterable[tuple[int, float]], fresh: int, options: Tensor
    ) -> None:
        """Their odds add to those of the parent's children. New nodes are numbered from `fresh` on."""
        children = (self.parents == parent) & (self.chances > 0)
        factor, origin = options[Sampling.TABLE_ALONE_ODDS], Origin.TABLE_ALONE
        if children[: self._first_copied].any():
            factor, origin = options[Sampling.TABLE_BESIDE_ODDS] / TABLE_BESIDE, Origin.TABLE_BESIDE
        factor, added = (
            factor * (1 - self.chances[children].sum()).clamp(min=0),
            torch.zeros_like(self.chances),
        )
        for node, (token, odds) in enumerate(suggestions, fresh):
            if odds * factor > 0:
                if not (children & (self.tokens == token)).any():
                    self.tokens[node], self.parents[node], self.origins[node] = token, parent, 0
                    children[node] = True
                added[(children & (self.tokens == token)).nonzero()[0]] += odds * factor
        self.origins += (added > self.chances) * origin.value
        self.chances = torch.where(children, (self.chances + added) / (1 + added.sum()), self.chances)

    def likeliest(self, count: int, table: Tensor | None, text: list[int], options: Tensor) -> list[int]:
        survivals, paths = torch.zeros_like(self.chances), {-1: list[int]()}
        node, best = -1, torch.tensor(1.0)
        for place in range(count):
            if table is not None:
                fresh = self._first_copied + count + place * RECALLED
                self.join_recalled(node, recalled(table, text, paths[node]), fresh, options)
            survivals = torch.where(self.parents == node, best * self.chances, survivals)
            if not (best := survivals.max()) > 0:
                break
            survivals[node := int(survivals.argmax())] = 0
            paths[node] = [*paths[int(self.parents[node])], int(self.tokens[node])]
        return list(paths)[1:]
