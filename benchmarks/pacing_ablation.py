"""A SIMULATION of what each adaptive mechanism of `--draft-tokens auto` earns.

The engine and its policy are the real ones, and the drafts are a real drafter's, recorded once. The clock is
not real: a round costs what `Scenario` says. So the figures repeat exactly, and compare only policies.

    python benchmarks/pacing_ablation.py traces.json --record ARTIFACT --prompts PROMPTS.jsonl
"""

import argparse
import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import draft_traces
from draft_traces import Trace
from report import print_table, ratios

from specc.runtime.artifact.plan import DrafterTraits
from specc.runtime.engine import sequences
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import Block, BlockResult
from specc.runtime.speculation import backoff, drafts, pacing
from specc.runtime.speculation.backoff import Backoff
from specc.runtime.speculation.costs import Costs, SmallModelCosts
from specc.runtime.speculation.pacing import Pacer
from specc.runtime.speculation.policy import DraftPolicy
from specc.tools.prompts import read_prompts

BLOCK, SERIAL = DrafterTraits(7, True, True), DrafterTraits(7, False, True)
SMALL_MODEL = DrafterTraits(7, False, False)
_PHASE_TOKENS = 600  # between changes of load or of the machine
_DOUBLING_CONTEXT = 8000  # positions, at which attention costs a row as much as the weights do
_NOISE = 0.1
_LEAST_CHANGE = 1  # percent


@dataclass(frozen=True)
class Scenario:
    """Costs are in plain rounds of one sequence. A tuple's values take turns, a phase each."""

    drafter: DrafterTraits = BLOCK
    pass_cost: float = 0.15  # of one pass of the drafter, beside the target's over as many rows
    useless: float = 0.0  # the share of requests on which the drafter is always wrong
    repeats: bool = True  # if not, prompt lookup is always wrong
    clients: tuple[int, ...] = (1,)
    ridge: tuple[int, ...] = (8,)  # rows past which a pass is bound by arithmetic; the table knows the first
    context: int = 1
    max_tokens: int = 1000
    tree: bool = True


SCENARIOS = {
    "good": Scenario(),
    "good x4": Scenario(clients=(4,)),
    "good x32": Scenario(clients=(32,)),
    "serial": Scenario(SERIAL, 0.08),
    "GPU x16": Scenario(SERIAL, 0.08, clients=(16,), ridge=(128,)),
    "useless": Scenario(useless=1, tree=False),
    "useless, short": Scenario(useless=1, tree=False, max_tokens=24),
    "useless x4": Scenario(useless=1, clients=(4,)),
    "no repeats x4": Scenario(repeats=False, clients=(4,)),
    "half useless": Scenario(useless=0.5),
    "slow": Scenario(SMALL_MODEL, 0.5),
    "slow x4": Scenario(SMALL_MODEL, 0.5, clients=(4,)),
    "load varies": Scenario(pass_cost=0.3, clients=(6, 6, 1)),
    "drift": Scenario(ridge=(8, 4, 16, 4)),
    "long": Scenario(context=4000),
}


class SimulatedRounds:
    """Stands for `Rounds` and `Profiler`. Prefill is free."""

    page_size, max_rows, max_sequences, max_drafts, looped_rounds = 1024, 288, 32, 15, 1
    pages, slots, window_pages = 1000, 0, 0

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self.scenario, self.drafter, self.memory = scenario, scenario.drafter, self
        self.traces: dict[Request, tuple[Trace, bool]] = {}
        self.elapsed, self._tokens, self._noise = 0.0, 0, random.Random(seed)

    def clock(self) -> float:
        return self.elapsed

    def now(self, values: Sequence[int]) -> int:
        return values[self._tokens // _PHASE_TOKENS % len(values)]

    def costs(self, *_: object) -> Costs:
        table = {
            0: {rows: self._pass(rows) for rows in (1, 2, 4, 6, 8, 10, 12, 16, 24, 32, 64, 128, 256)},
            2048: {rows: self._pass(rows) + _attention(2048, rows) for rows in (1, 8)},
        }
        step = self.scenario.pass_cost * self._pass(1)
        return Costs(table, None if self.drafter.reads_states else SmallModelCosts(step))

    def discard(self) -> None:
        """`costs` is always up to date."""

    def run(self, blocks: Sequence[Block]) -> list[BlockResult]:
        results = list(map(self._result, blocks))
        self.seconds = self.drafting_seconds = 0.0
        if any(each.scored for each in blocks):
            verifying = self._pass(sum(each.scored for each in blocks))
            verifying += sum(_attention(each.start, each.scored) for each in blocks)
            noise = self._noise.uniform(1 - _NOISE, 1 + _NOISE)
            self.drafting_seconds = noise * self._drafting(blocks, results)
            self.seconds = noise * verifying + self.drafting_seconds
            self.elapsed += self.seconds
            self._tokens += sum(len(each.committed) for each in results)
        return results

    def _result(self, block: Block) -> BlockResult:
        request, committed, row = block.request, [], 0
        if not block.scored:
            return BlockResult([], [], block.start + len(block.tokens), 0, drafts.Drafts())
        (trace, is_useless), done = self.traces[request], len(request.token_ids)
        first = len(block.tokens) - block.scored
        rows = list(zip(block.parents or range(-1, block.scored - 1), block.tokens[first:], strict=True))
        for token in trace.answer[done : request.max_tokens]:
            committed.append(token)
            if (row, token) not in rows:
                break
            row = rows.index((row, token))
        steps, proposed = draft_traces.replay(trace, done + len(committed) - 1, block, is_useless)
        absorbs = steps or (block.draft_steps == 0 and self.drafter.reads_states) or not done
        absorbed = block.start + first + len(committed) if absorbs else block.absorbed
        return BlockResult(committed, [], absorbed, steps, proposed)

    def _drafting(self, blocks: Sequence[Block], results: list[BlockResult]) -> float:
        pairs = list(zip(blocks, results, strict=True))
        absorbed = sum(y.absorbed - x.absorbed for x, y in pairs if x.request.token_ids)
        if self.drafter.drafts_in_blocks:
            passes = [sum(x.draft_steps for x, y in pairs if y.steps)]
        else:
            passes = [sum(y.steps > step for y in results) for step in range(self.drafter.max_steps)]
        if self.drafter.reads_states:  # projecting the target's states is a quarter of a pass
            return self.scenario.pass_cost * (self._pass(absorbed) / 4 + sum(map(self._pass, passes)))
        return self.scenario.pass_cost * sum(map(self._pass, [max(absorbed, passes[0]), *passes[1:]]))

    def _pass(self, rows: int) -> float:
        share = rows / self.now(self.scenario.ridge)
        return rows and max(1 + 0.2 * share, 1.2 * share)


def _attention(cached: int, rows: int) -> float:
    return cached / _DOUBLING_CONTEXT * (1 + rows) / 2


def simulated_seconds(scenario: Scenario, traces: list[Trace], seed: int, draft_tokens: int | None) -> float:
    """Each client sends its next request as its last one ends."""
    rounds, chooser = SimulatedRounds(scenario, seed), random.Random(seed)
    engine, unsent = Engine(rounds, rounds), chooser.sample(traces, len(traces))
    while unsent or engine.running or engine.waiting:
        while unsent and len(engine.running) + len(engine.waiting) < rounds.now(scenario.clients):
            trace = unsent.pop()
            if not scenario.repeats:
                trace = replace(trace, lookups=[(n, [-1] * len(tokens)) for n, tokens in trace.lookups])
            length = min(len(trace.answer), scenario.max_tokens)
            request = Request([0] * scenario.context, length, draft_tokens=draft_tokens)
            request.tree, rounds.traces[request] = scenario.tree, (trace, chooser.random() < scenario.useless)
            engine.submit(request)
        engine.step()
    return rounds.elapsed


def _fixed(owner: type, name: str, value: object) -> AbstractContextManager:
    """An attribute that keeps one value, whatever is assigned to it."""
    return patch.object(owner, name, property(lambda _: value, lambda *_: None), create=True)


def _uncalibrated(*columns: str) -> AbstractContextManager:
    kept = {origin: [x for x in its if x not in columns] for origin, its in drafts._FACTORS.items()}
    return patch.object(drafts, "_FACTORS", kept)


def _never_pausing(credit: float) -> AbstractContextManager:
    settle = Backoff.settle
    return patch.object(Backoff, "settle", lambda x, gain: x.most_credit == credit or settle(x, gain))


WITHOUT: dict[str, Callable[[], AbstractContextManager]] = {
    "cost drift": lambda: _fixed(pacing._Pace, "stretch", 1.0),
    "cost of context": lambda: _fixed(Costs, "_further", 0.0),
    "measured throughput": lambda: _fixed(Pacer, "_gain", 1.0),
    "all calibration": lambda: _uncalibrated(*drafts.EVEN_ODDS),
    "- of first choices": lambda: _uncalibrated("first_odds"),
    "- of siblings": lambda: _uncalibrated("rival_odds"),
    "- of lookup beside drafts": lambda: _uncalibrated("beside_odds"),
    "- of lookup alone": lambda: _uncalibrated("alone_odds"),
    "early stop": lambda: patch.object(Pacer, "min_survival", lambda _: 0.0),
    "- learned next chance": lambda: _fixed(Pacer, "_next_chance", 0.5),
    "- learned row price": lambda: _fixed(Pacer, "_edge", 0.0),
    "block length": lambda: patch.object(backoff, "_BLOCK_GROWTH", 99),
    "stop when saturated": lambda: patch.object(Pacer, "is_saturated", lambda *_: False),
    "all back-off": lambda: patch.object(Backoff, "settle", lambda *_: None),
    "- by request": lambda: _never_pausing(backoff._REQUEST_CREDIT),
    "- by engine": lambda: _never_pausing(backoff._ENGINE_CREDIT),
    "- by batch size": lambda: patch.object(DraftPolicy, "_backoff", lambda x, _: x._backoffs[0]),
    "- growing pauses": lambda: patch.object(backoff, "_LONGEST_PAUSE", 17),
    "- inherited credit": lambda: patch.object(
        Backoff, "for_request", lambda _: Backoff(0.0, backoff._REQUEST_CREDIT)
    ),
    "going without": lambda: _fixed(sequences.Sequence, "has_drafter", True),
}


def _change(before: list[float], after: list[float]) -> str:
    percent, each = 100 * (sum(before) / sum(after) - 1), ratios(before, after)
    is_clear = abs(percent) >= _LEAST_CHANGE and (min(each) > 1 or max(each) < 1)
    return f"{percent:+.1f}{'*' * is_clear}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("traces", type=Path, help="written by --record, and otherwise read")
    parser.add_argument("--record", type=Path, metavar="ARTIFACT")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--limit", type=int, default=42)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--only", nargs="*", default=WITHOUT, metavar="MECHANISM")
    parser.add_argument("--seeds", type=int, default=3, help="each orders the requests, and draws the noise")
    arguments = parser.parse_args()
    if arguments.record:
        prompts = [each.prompt for each in read_prompts(arguments.prompts)[: arguments.limit]]
        draft_traces.save(
            draft_traces.record(arguments.record, prompts, arguments.max_tokens), arguments.traces
        )
    traces = draft_traces.load(arguments.traces)

    def seconds(ablation: AbstractContextManager, draft_tokens: int | None = None) -> list[list[float]]:
        with ablation:
            return [
                [simulated_seconds(each, traces, seed, draft_tokens) for seed in range(arguments.seeds)]
                for each in SCENARIOS.values()
            ]

    plain, whole = seconds(nullcontext(), 0), seconds(nullcontext())
    rows = [["speed-up over plain", *(f"{sum(x) / sum(y):.2f}" for x, y in zip(plain, whole, strict=True))]]
    rows += [[name, *map(_change, whole, seconds(WITHOUT[name]()))] for name in arguments.only]
    print("Simulated. The change in tokens a second without each mechanism, in percent.")
    print(f"A * marks a change of at least {_LEAST_CHANGE}% that has the same sign for every seed.\n")
    print_table(["", *SCENARIOS], rows)


if __name__ == "__main__":
    main()
