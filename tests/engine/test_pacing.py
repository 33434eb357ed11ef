"""The choice of draft length, on a simulated machine, and the table of costs behind it."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
from kit import VOCABULARY, rounds_of
from random_drafters import drafter_of, small_target

import specc
from specc.runtime.artifact.plan import DrafterTraits
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import BlockResult
from specc.runtime.speculation import profiler
from specc.runtime.speculation.backoff import Backoff
from specc.runtime.speculation.costs import Costs, SmallModelCosts
from specc.runtime.speculation.drafts import CHAIN, Drafts
from specc.runtime.speculation.pacing import Offers, Pacer
from specc.runtime.speculation.policy import DraftPolicy
from specc.runtime.speculation.profiler import Profiler

MOST, FIRST_CHOICE = 7, CHAIN | 2


class Machine:
    """Stands for `Rounds` and `Profiler`. The right token is 0, and a round of one row costs 1."""

    page_size, max_rows, max_sequences, max_drafts, looped_rounds = 32, 288, 32, MOST, 1
    pages, slots, window_pages = 10_000, 0, 0

    def __init__(self, acceptance, confidence, step_cost, row_cost, absorbing_cost=0.0):
        self.drafter, self.absorbing_cost = (
            DrafterTraits(MOST, reads_states=absorbing_cost > 0),
            absorbing_cost,
        )
        self.memory, self.total, self.random = self, 0.0, random.Random(0)
        self.acceptance, self.confidence = acceptance, confidence
        self.step_cost, self.row_cost = step_cost, row_cost
        self.slowdown, self.stored, self.measurements = 1, None, 0

    def cost(self, rows):
        return self.slowdown * (1 + self.row_cost * (rows - 1))

    def clock(self):
        return self.total

    def engine(self):
        return Engine(self, self)

    def costs(self, *_):
        if not self.stored:
            self.stored = Costs({0: {rows: self.cost(rows) for rows in (1, 2, 64)}}, self.drafter_costs())
            self.measurements += 1
        return self.stored

    def drafter_costs(self):
        return SmallModelCosts()

    def discard(self):
        self.stored = None

    def run(self, blocks):
        outcomes = list(map(self.outcome, blocks))
        self.drafting_seconds = self.step_cost * max(each.steps for each in outcomes)
        if absorbed := sum(
            len(x.committed) for x, y in zip(outcomes, blocks, strict=True) if y.draft_steps >= 0
        ):
            self.drafting_seconds += self.absorbing_cost * self.cost(absorbed)
        verifying = self.cost(sum(len(each.tokens) for each in blocks)) * self.random.uniform(0.9, 1.1)
        self.seconds = verifying + self.drafting_seconds
        self.total += self.seconds
        return outcomes

    def outcome(self, block):
        odds = self.confidence / (1 - self.confidence) * block.odds["first_odds"]
        chance, steps = odds / (1 + odds), 0
        while steps < block.draft_steps and chance**steps >= block.min_survival:
            steps += 1
        tokens = [int(self.random.random() > self.acceptance) for _ in range(steps)]
        drafts = Drafts(tokens, list(range(-1, steps - 1)), [chance] * steps, [FIRST_CHOICE] * steps)
        count = min([*block.tokens, 1].index(1), block.request.tokens_left)
        return BlockResult([0] * count, [], 0, steps, drafts)


class SmallModelMachine(Machine):
    """The drafter must read what it has skipped. The token 9 ends an answer at `answer_length`."""

    def __init__(self, acceptance, step_cost):
        super().__init__(acceptance, 0.8, step_cost, 0.08)

    def drafter_costs(self):
        return SmallModelCosts(self.step_cost, self.step_cost * self.row_cost)

    def run(self, blocks):
        (block,), self.drafting_seconds = blocks, 0.0
        result = self.outcome(replace(block, tokens=block.tokens[-max(block.scored, 1) :]))
        left = self.answer_length - len(block.request.token_ids)
        committed = [*result.committed[: left - 1], 9][: len(result.committed) * (block.scored > 0)]
        absorbed, steps = block.absorbed, result.steps * (block.scored > 0)
        if block.draft_steps > 0:
            known = block.start + len(block.tokens) - block.scored + len(committed) + 1
            absorbed = min(known, block.absorbed + self.max_rows)
            steps *= absorbed == known
            self.drafting_seconds = self.step_cost * (
                self.cost(absorbed - block.absorbed) + max(steps - 1, 0)
            )
        self.seconds = self.cost(len(block.tokens)) + self.drafting_seconds
        self.total += self.seconds
        return [BlockResult(committed, [], absorbed, steps, result.drafts if steps else Drafts())]

    def seconds_for(self, lengths, draft_tokens=None):
        """Of whole requests, one after another, given the lengths of their prompts and answers."""
        engine, began = self.engine(), self.total
        for prompt_length, self.answer_length in lengths:
            engine.submit(Request([0] * prompt_length, 1000, end_ids=(9,), draft_tokens=draft_tokens))
            while engine.step():
                pass
        return self.total - began


def speedup_of(engine, fixed=None, clients=1, length=1000, rounds=1500):
    """Over the time of that many plain rounds. Each client sends its next request as its last one ends."""
    machine, tokens = engine.rounds, engine.totals.generated_tokens
    end = machine.total + rounds * machine.cost(clients)
    while machine.total < end:
        for _ in range(clients - len(engine.running) - len(engine.waiting)):
            engine.submit(Request([0], length, draft_tokens=fixed))
        engine.step()
    for request in list(engine.running):
        engine.cancel(request)
    return (engine.totals.generated_tokens - tokens) / (rounds * clients)


def speedup(*parameters, **load):
    return speedup_of(Machine(*parameters).engine(), **load)


@pytest.mark.parametrize("clients", [1, 16])
@pytest.mark.parametrize(
    "machine",
    [(0.75, 0.6, 0.08, 0.015), (0.9, 0.5, 0.02, 0.02), (0.6, 0.9, 0.2, 0.05), (0.5, 0.5, 0.0, 0.2)],
)
def test_auto_is_near_the_best_fixed_length(machine, clients):
    best = max(speedup(*machine, fixed=count, clients=clients, rounds=400) for count in (0, 1, 2, 3, 5, MOST))
    assert speedup(*machine, clients=clients) > 0.95 * best


@pytest.mark.parametrize("machine", [(0.0, 0.9, 0.1, 0.05), (0.02, 0.1, 0.3, 0.02), (0.9, 0.9, 1.2, 0.05)])
def test_a_drafter_that_does_not_pay_costs_little(machine):
    assert speedup(*machine, fixed=3) < 0.82
    assert speedup(*machine) > 0.97


@pytest.mark.parametrize("absorbing_cost", [0.0, 0.08])
@pytest.mark.parametrize(("clients", "length"), [(1, 2000), (1, 50), (4, 50), (32, 50)])
def test_a_useless_drafter_costs_little_however_short_the_requests(clients, length, absorbing_cost):
    assert speedup(0.0, 0.9, 0.1, 0.15, absorbing_cost, clients=clients, length=length) > 0.97


@pytest.mark.parametrize("absorbing_cost", [0.0, 0.08])
def test_a_drafter_that_has_been_useless_is_tried_again(absorbing_cost):
    engine = Machine(0.0, 0.8, 0.03, 0.02, absorbing_cost).engine()
    speedup_of(engine, length=100)
    engine.rounds.acceptance = 0.8
    assert speedup_of(engine, length=100) > 2


class ExpertsMachine(Machine):
    """Each row takes 8 of 64 experts, which are four fifths of a plain round."""

    def cost(self, rows):
        return 0.2 + 0.8 * 8 * (1 - (1 - 1 / 8) ** rows)

    def costs(self, *_):
        return Costs({0: {rows: self.cost(rows) for rows in profiler._ROWS}})


class RecurrentMachine(Machine):
    """Each sequence's state costs as much as four rows."""

    def cost(self, sequences):
        return super().cost(sequences) + 4 * self.row_cost * (sequences - 1)

    def costs(self, *_):
        return Costs({0: {rows: Machine.cost(self, rows) for rows in (1, 64)}}, sequence=4 * self.row_cost)

    def run(self, blocks):
        outcomes, self.drafting_seconds = list(map(self.outcome, blocks)), 0.0
        self.seconds = self.cost(len(blocks)) + self.row_cost * sum(len(each.tokens) - 1 for each in blocks)
        self.total += self.seconds
        return outcomes


@pytest.mark.parametrize(
    ("kind", "acceptance", "clients", "share"),
    [(ExpertsMachine, 0.5, 1, 0.97), (ExpertsMachine, 0.7, 4, 0.85), (RecurrentMachine, 0.7, 16, 0.97)],
)
def test_auto_counts_experts_and_recurrent_state(kind, acceptance, clients, share):
    def speed(fixed):
        return speedup_of(kind(acceptance, 0.6, 0.0, 0.1).engine(), fixed, clients, rounds=150)

    assert speed(None) > share * max(map(speed, (0, 2, MOST)))


class SlowHostMachine(Machine):
    """The host takes a tenth of a round, and as much again for a round that grows a tree."""

    def run(self, blocks):
        self.total += 0.1 + 0.1 * any(each.tree_size for each in blocks)
        return super().run(blocks)


@pytest.mark.parametrize(("acceptance", "least"), [(0.0, 0.98), (0.7, 1.8)])
def test_speculation_rests_unless_it_pays_for_the_hosts_work(acceptance, least):
    def seconds(**options):
        engine = SlowHostMachine(acceptance, 0.5, 0.0, 0.05).engine()
        engine.submit(Request([0], 2000, **options))
        while engine.step():
            pass
        return engine.rounds.total

    assert seconds(draft_tokens=0) / seconds(tree=True) > least


def whole_request_speedup(acceptance, step_cost, lengths):
    machine = SmallModelMachine(acceptance, step_cost)
    return machine.seconds_for(lengths, 0) / machine.seconds_for(lengths)


def requests_of(answers, count=20):
    chooser = random.Random(0)
    return [(chooser.randint(40, 700), chooser.randint(*answers)) for _ in range(count)]


@pytest.mark.parametrize("answers", [(1, 4), (4, 16), (16, 64), (100, 200)])
@pytest.mark.parametrize(("acceptance", "step_cost"), [(0.9, 10), (0.8, 0.7), (0.0, 0.1), (0.8, 0.1)])
def test_a_small_model_does_not_slow_whole_requests(acceptance, step_cost, answers):
    assert whole_request_speedup(acceptance, step_cost, requests_of(answers)) > 0.97


@pytest.mark.parametrize(("acceptance", "step_cost", "answer"), [(0.9, 10, 300), (0.8, 0.1, 8)])
def test_nor_does_it_slow_the_first_request(acceptance, step_cost, answer):
    assert whole_request_speedup(acceptance, step_cost, [(700, answer)]) == 1


def test_a_good_small_model_catches_up_for_long_answers():
    assert whole_request_speedup(0.8, 0.1, [(400, 300)]) > 1.4
    machine, lengths = SmallModelMachine(0.8, 0.1), requests_of((200, 300))
    best = min(machine.seconds_for(lengths, fixed) for fixed in (2, 3, 4))
    assert best / machine.seconds_for(lengths) > 0.93


def test_a_small_model_that_has_been_useless_is_tried_again():
    machine, totals = SmallModelMachine(0.0, 0.1), []

    def lengths():
        for machine.acceptance in (0.0, 0.8, 0.8):
            yield from [(300, 100)] * 15
            totals.append(machine.total)

    machine.seconds_for(lengths())
    assert totals[0] / (totals[2] - totals[1]) > 1.3


@pytest.mark.parametrize(
    ("then", "now", "rounds", "measurements"),
    [(4, 1, 100, 2), (1.2, 1, 500, 1), (1, 4, 500, 1), pytest.param(1, 4, 17000, 2, marks=pytest.mark.slow)],
)
def test_costs_that_real_rounds_contradict_are_measured_again(then, now, rounds, measurements):
    machine = Machine(0.0, 0.5, 0.1, 0.05)
    machine.slowdown, engine = then, machine.engine()
    engine.know_costs()
    machine.slowdown = now
    speedup_of(engine, length=200, rounds=rounds + 200)
    assert machine.measurements == measurements


def test_a_pause_under_load_does_not_outlast_the_load():
    engine = Machine(0.6, 0.6, 0.03, 0.1, 0.2).engine()
    assert speedup_of(engine, clients=8, length=100) > 0.97
    assert speedup_of(engine, rounds=200) > 1.1


def test_a_full_batch_goes_without_a_drafter_that_reads_states():
    engine = Machine(0.8, 0.8, 0.01, 0.15, 0.08).engine()
    for _ in range(32):
        engine.submit(Request([0], 5))
    assert {block.draft_steps for blocks in iter(engine.step, []) for block in blocks} == {-1}


def test_copies_are_drafted_without_the_drafter(no_probe, monkeypatch):
    monkeypatch.setattr(DraftPolicy, "_adaptive_steps", lambda *_: -1)
    with specc.compile(small_target(), draft=drafter_of("peagle"), backend="torch") as model:
        result = model.generate([5] * 8, max_tokens=20, logit_bias={5: 100})
    assert result.token_ids == [5] * 20 and result.stats.tokens_per_round > 3


def shares(pacer, offers, taken, room):
    return pacer.share(Offers.of(offers), taken, room).tolist()


def test_rows_go_to_the_likeliest_drafts_and_shrink_with_load():
    pacer = Pacer(Costs({0: {1: 1.0, 8: 1.1, 64: 8.0}}))
    sure, unsure = ([0.95, 0.9, 0.85], 0), ([0.4, 0.2, 0.1], 0)
    assert shares(pacer, [unsure], 1, 287) == [3]
    assert shares(pacer, [unsure, sure], 2, 4) == [1, 3]
    assert shares(pacer, [unsure] * 31 + [sure], 32, 256) == [0] * 32
    assert shares(pacer, [unsure] * 5 + [sure], 6, 256) == [0] * 5 + [3]


def test_a_batch_that_is_bound_by_its_rows_drafts_nothing_until_it_thins():
    engine = Machine(0.8, 0.8, 0.01, 0.15).engine()
    for count in [300] + [50] * 31:
        engine.submit(Request([0], count))
    _, *rounds = ([block.draft_steps for block in blocks] for blocks in iter(engine.step, []))
    assert all(not any(each) for each in rounds if len(each) == 32)
    assert all(each == [MOST] for each in rounds if len(each) == 1) and len(rounds) < 200


@pytest.mark.parametrize(("free_rows", "drafts"), [(8, 7), (12, 11), (18, 15)])
def test_the_choice_follows_a_machine_that_has_changed_since_its_table(free_rows, drafts):
    pacer, chooser = Pacer(Costs({0: {1: 1.0, 12: 1.0, 24: 2.0}})), random.Random(0)
    for _ in range(600):
        (count,) = shares(pacer, [([chooser.choice([0.1, 0.1, 0.9])] * chooser.randint(1, 15), 0)], 1, 287)
        seconds = 3 * max(1, (count + 1) / free_rows) * chooser.uniform(0.9, 1.1)
        pacer.time_round([(count, 0)], 2, 0, seconds, 0.0)
    assert shares(pacer, [([0.1] * 15, 0)], 1, 287) == [pytest.approx(drafts, abs=1)]


def test_drafts_that_bring_in_experts_are_verified_only_for_the_cheaper_ones_after_them():
    pacer = Pacer(ExpertsMachine(0, 0, 0, 0).costs())
    offers = [0.5, 0.3, 0.2], [0.6], [0.6] * 15
    assert [shares(pacer, [(each, 0)], 1, 287) for each in offers] == [[0], [0], [15]]


def test_recurrent_state_does_not_make_a_batch_saturated():
    table = {0: {1: 1.0, 64: 7.3}}
    assert [Pacer(Costs(table, sequence=x)).is_saturated(32, 0) for x in (0.0, 0.4)] == [True, False]


def test_a_long_context_makes_rows_dearer():
    pacer = Pacer(Costs({0: {1: 1.0, 8: 1.07}, 2048: {1: 1.5, 8: 5.0}}))
    assert [shares(pacer, [([0.6, 0.3, 0.1], cached)], 1, 9) for cached in (0, 2048)] == [[3], [1]]


def test_a_block_drafter_is_asked_for_a_little_more_than_was_just_verified(no_probe, monkeypatch):
    counts = iter([0, 1, 3, 4, 6])
    monkeypatch.setattr(Pacer, "share", lambda *_: np.array([next(counts)]))
    monkeypatch.setattr(Backoff, "settle", lambda *_: None)
    monkeypatch.setattr(Pacer, "min_survival", lambda _: 0.0)
    with specc.compile(small_target(), draft=drafter_of("peagle"), backend="torch") as model:
        model._engine.submit(Request([3, 4], 30))
        assert [model._engine.step()[0].draft_steps for _ in range(6)] == [7, 3, 4, 6, 7, 7]


def profiled(model):
    return Profiler("key", VOCABULARY).costs(rounds_of(model), 0)


def saved_costs(version=3, seconds=1, step=0):
    table = {0: {1: seconds, 2: 2}}
    return json.dumps({"format_version": version, "seconds": table, "drafter": {"step": step}, "sequence": 0})


@pytest.mark.parametrize(
    "damage", ["", "[]", saved_costs(version=1), saved_costs(seconds=-1), saved_costs(step="x"), None]
)
def test_costs_are_measured_once_and_again_if_damaged_or_discarded(half_right, tmp_path, monkeypatch, damage):
    monkeypatch.setenv("SPECC_CACHE", str(tmp_path))
    first, again, path = profiled(half_right), profiled(half_right), tmp_path / "costs" / "key.json"
    assert len(first.table) == 2 and first.drafter.step > 0
    assert (again.table, again.drafter) == (first.table, first.drafter)
    Profiler("key", VOCABULARY).discard() if damage is None else path.write_text(damage)
    assert profiled(half_right).table.keys() == first.table.keys()
    assert json.loads(path.read_text())["seconds"]["0"]["1"] != first.table[0][1]


def test_the_table_is_not_misled_by_drift_or_by_one_lucky_round(half_right, monkeypatch):
    rounds, paces, sweeps = rounds_of(half_right), random.Random(0), []

    def run(blocks):
        rows = len(blocks[0].tokens)
        if (blocks[0].start, rows) == (0, 1):
            sweeps.append(paces.uniform(1, 2))
        rounds.seconds = sweeps[-1] * (9 + rows) * (0.3 if len(sweeps) == rows else 1)

    monkeypatch.setattr(rounds, "run", run)
    short = profiler._time_target(rounds, [0] * 5, VOCABULARY)[0]
    assert {rows: 10 * each / short[1] - 9 for rows, each in short.items()} == pytest.approx(
        {rows: rows for rows in short}
    )


def test_a_sequence_is_timed_with_state_of_its_own(half_right, monkeypatch):
    rounds = rounds_of(half_right)

    def run(blocks):
        rows, read = sum(len(x.tokens) for x in blocks), {x.slots[0] for x in blocks if x.start}
        rounds.seconds = 9 + rows + 3 * len(read)

    monkeypatch.setattr(rounds, "run", run)
    assert profiler._time_sequence(rounds, [0] * 5, [1, 2, 3, 4], {0: {1: 13, 4: 16}}) == pytest.approx(3)


def test_a_cache_that_cannot_be_written_is_no_error(half_right, tmp_path, monkeypatch):
    (tmp_path / "costs").touch()
    monkeypatch.setenv("SPECC_CACHE", str(tmp_path))
    assert profiled(half_right).table[0][1] > 0
