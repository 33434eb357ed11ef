"""What a real drafter proposed at every position of some real answers, and its replay under any settings.

Drafts never change the output, so one recording serves every drafting policy.
"""

import heapq
import json
from dataclasses import asdict, dataclass
from pathlib import Path

import specc
from specc.ir.ops.round.drafting import longest_match
from specc.ir.ops.round.trees import ALONE, BESIDE
from specc.runtime.artifact.tables import Origin
from specc.runtime.engine.request import Request, SamplingParams
from specc.runtime.engine.rounds import Block
from specc.runtime.speculation.drafts import CHAIN, EVEN_ODDS, Drafts
from specc.runtime.speculation.policy import DraftPolicy

_FIRST, _BESIDE, _ALONE = map(int, (Origin.FIRST, Origin.COPY_BESIDE, Origin.COPY_ALONE))


@dataclass
class Trace:
    answer: list[int]
    trees: list[Drafts]  # the drafter's own, uncalibrated, after each token of the answer
    lookups: list[
        tuple[int, list[int]]
    ]  # there, the length of the longest earlier match and what followed it


class _Recorder(DraftPolicy):
    """Drafts all that it can and verifies none of it, so that every position is an anchor."""

    trees: dict[Request, list[Drafts]]

    def admit(self, sequence, lengths) -> None:
        sequence.has_drafter = True

    def share(self, offers, taken, room):
        return 0 * offers.lengths

    def instruct(self, sequence, block, chain=None) -> None:
        block.draft_steps, block.tree_size = self._drafter.max_steps, self._max_drafts
        block.odds = EVEN_ODDS | {
            name: 0.0 for name in EVEN_ODDS if name.endswith(("beside_odds", "alone_odds"))
        }

    def observe(self, batch, results, seconds, drafting) -> None:
        for (sequence, _), result in zip(batch, results, strict=True):
            self.trees[sequence.request] += [result.drafts] * len(result.committed)


def record(artifact: Path, prompts: list, max_tokens: int) -> list[Trace]:
    """Every other answer is sampled."""
    with specc.load(artifact) as model:
        engine, ends = model._engine, model.artifact.metadata.end_ids
        most = engine.rounds.max_drafts
        requests = [
            Request(model.encode(each), max_tokens, SamplingParams(0.8 * (i % 2), seed=i), ends)
            for i, each in enumerate(prompts)
        ]
        engine._policy = recorder = _Recorder(engine.rounds.drafter, most)
        recorder.trees = {each: [] for each in requests}
        engine.waiting.extend(requests)
        while engine.step():
            pass
    return [
        Trace(
            each.token_ids,
            recorder.trees[each],
            [_lookup(each.prompt + each.token_ids[: i + 1], most) for i in range(len(each.token_ids))],
        )
        for each in requests
    ]


def _lookup(text: list[int], count: int) -> tuple[int, list[int]]:
    length, source = longest_match(text)
    for depth in range(count if length else 0):
        text.append(text[source + depth])
    return length, text[-count:] if length else []


def save(traces: list[Trace], path: Path) -> None:
    path.write_text(json.dumps(list(map(asdict, traces))))


def load(path: Path) -> list[Trace]:
    stored = json.loads(path.read_bytes())
    return [Trace(**each | {"trees": [Drafts(**tree) for tree in each["trees"]]}) for each in stored]


def replay(trace: Trace, place: int, block: Block, is_useless: bool) -> tuple[int, Drafts]:
    """The steps taken and the drafts, by the rules of `specc/ir/ops/round/trees.py`.

    A useless drafter is just as confident, and always wrong.
    """
    tree, odds = trace.trees[place], block.odds
    children: dict[int, list[list]] = {}  # by parent: each one's chance, token, origin and number
    stated, depths = {}, {-1: 0}
    steps, survival = min(max(block.draft_steps, 0), 1), 1.0
    for node, (token, parent, chance, origin) in enumerate(
        zip(tree.tokens, tree.parents, tree.confidences, tree.origins, strict=True)
    ):
        depths[node] = depths[parent] + 1
        if depths[node] > steps:
            continue
        if origin & _FIRST:
            weight = chance * odds["first_odds"]
            stated[parent] = chance, (chance := weight / (weight + 1 - chance))
        else:
            before, after = stated.get(parent, (0.0, 0.0))
            chance = (1 - after) * min(chance / (1 - before) * odds["rival_odds"], 1)
        children.setdefault(parent, []).append([chance, -1 - token if is_useless else token, origin, node])
        if origin & CHAIN and (survival := survival * chance) >= block.min_survival:
            steps = min(steps + 1, block.draft_steps)
    if block.tree_size:
        _join_lookup(children, *trace.lookups[place], odds)
    return steps, _likeliest(children, block.tree_size)


def _join_lookup(children: dict[int, list[list]], length: int, tokens: list[int], odds) -> None:
    parent = -1
    for depth, token in enumerate(tokens):
        siblings, matched = children.setdefault(parent, []), length + depth
        if siblings:
            ratio, origin = odds["beside_odds"] * matched**2 / BESIDE, _BESIDE
        else:
            ratio, origin = odds["alone_odds"] * matched / ALONE, _ALONE
        for each in siblings:
            each[0] /= ratio + 1
        if not (same := next((each for each in siblings if each[1] == token), None)):
            siblings.append(same := [0.0, token, 0, -2 - depth])
        same[0], same[2], parent = same[0] + ratio / (ratio + 1), same[2] | origin, same[3]


def _likeliest(children: dict[int, list[list]], size: int) -> Drafts:
    """With a `size` of 0, the chain."""
    drafts, frontier, node, survival = Drafts(), [], -1, 1.0
    while not size or len(drafts.tokens) < size:
        for each in children.get(node, ()):
            if size or each[2] & CHAIN:
                heapq.heappush(frontier, (-survival * each[0], len(drafts.tokens) - 1, each))
        if not frontier:
            break
        negated, parent, (chance, token, origin, node) = heapq.heappop(frontier)
        survival = -negated
        drafts.tokens.append(token)
        drafts.parents.append(parent)
        drafts.confidences.append(chance)
        drafts.origins.append(origin)
    return drafts
