"""The GPU's engine, on CPU kernels: carried rows are those of the blocks, and no output changes."""

import random
from dataclasses import replace

import pytest
from kit import rounds_of, tiny, tokens
from overlap_kit import Alternating, inputs_of, overlapped
from random_drafters import drafter_of, small_target
from test_scheduling import anew, any_request, finished
from tiers import beyond_ci, in_tiers

import specc
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.inputs import Inputs
from specc.runtime.engine.request import Request, SamplingParams
from specc.runtime.executors.memory import Memory
from specc.runtime.speculation.drafts import Calibration
from specc.runtime.speculation.pacing import Pacer


@pytest.fixture(params=in_tiers(["small model", "dspark", "windows"], slow=["dspark"]))
def model(request, half_right, no_probe):
    if request.param == "small model":
        yield half_right
    elif request.param == "windows":
        with specc.compile(
            tiny("Mistral", sliding_window=8, max_position_embeddings=512), max_batch_tokens=64, context=512
        ) as compiled:
            assert rounds_of(compiled).plan.window
            yield compiled
    else:
        with specc.compile(small_target(), draft=drafter_of(request.param)) as compiled:
            yield compiled


@pytest.mark.parametrize(("seed", "pages"), [(0, 14), pytest.param(1, 40, marks=beyond_ci)])
def test_any_history_gives_the_tables_of_its_blocks_and_each_request_its_output(
    model, seed, pages, monkeypatch
):
    chooser, requests, carried, trees = random.Random(seed), [], 0, 0
    monkeypatch.setattr(rounds_of(model).memory, "pages", min(pages, rounds_of(model).memory.pages))
    monkeypatch.setattr(Pacer, "is_saturated", lambda *_: False)
    engine = overlapped(model, monkeypatch, idle_pages=5)
    rounds, before = engine.rounds, {}
    engine.meanwhile = lambda: before.update({each: len(each.token_ids) for each in requests})
    oracle = Inputs(rounds.plan, memory := Memory(rounds.plan, pages), None)
    for _ in range(300):
        if (event := chooser.random()) < 0.3 and len(engine.waiting) < 5:
            sampling = SamplingParams(0.8, logit_bias=chooser.choice([{}, {3: 2.0}]), seed=len(requests))
            top = chooser.choice([None, None, None, 1])
            requests.append(replace(any_request(chooser), top_logprobs=top, sampling=sampling))
            requests[-1].grammar = chooser.choice([None, None, None, Alternating()])
            engine.submit(requests[-1])
        elif event < 0.33 and requests:
            engine.cancel(chooser.choice(requests[-8:]))
        else:
            was_carrying = bool(engine._seats)
            if blocks := engine.step():
                then = [
                    replace(x, request=replace(x.request, token_ids=x.request.token_ids[: before[x.request]]))
                    for x in blocks
                ]
                extent, _ = oracle.write(then)
                tables, used = rounds.executor.seen
                assert tables == inputs_of(rounds, memory) and used.has_tree == extent.has_tree
                carried, trees = carried + was_carrying, trees + (was_carrying and extent.has_tree)
        engine.check_integrity()
    while engine.step():
        pass
    assert (
        carried > 50
        and trees
        and not engine.running
        and engine.state.free_positions == engine.state.max_positions
    )
    assert engine.totals.generated_tokens == sum(len(each.token_ids) for each in requests)
    for request in requests:
        plain = anew(request, draft_tokens=0, tree=False, grammar=request.grammar and Alternating())
        alone = finished(Engine(rounds_of(model)), plain)
        count = None if request.finish_reason else len(request.token_ids)
        assert (request.token_ids, request.logprobs) == (alone.token_ids[:count], alone.logprobs[:count])


@pytest.mark.parametrize(("count", "tree"), [(0, False), (3, False), (5, True)])
def test_carried_sequences_get_the_same_drafts(half_right, monkeypatch, count, tree):
    monkeypatch.setattr(Calibration, "learn", lambda *_: None)  # it would be a round behind
    requests = [Request(tokens(5 + i, i), 20 + 3 * i, draft_tokens=count, tree=tree) for i in range(6)]
    expected = list(map(anew, requests))
    finished(Engine(rounds_of(half_right)), *expected)
    finished(overlapped(half_right, monkeypatch), *requests)
    assert [(x.token_ids, x.verifications) for x in requests] == [
        (x.token_ids, x.verifications) for x in expected
    ]


def test_only_a_large_batch_is_a_round_behind(half_right, monkeypatch):
    for size, tokens_seen in (2, [1, 2, 3, 4]), (3, [1, 1, 2, 4]):
        engine, seen = overlapped(half_right, monkeypatch, least=3), []
        for request in (requests := [Request([i], 4, draft_tokens=0) for i in range(size)]):
            engine.submit(request)
        while engine.step():
            seen.append(len(requests[0].token_ids))
        assert seen == tokens_seen


def test_drafts_that_overflow_a_round_are_not_carried(self_drafting, monkeypatch):
    engine = overlapped(self_drafting, monkeypatch)
    engine.rounds.max_rows = 16
    requests = [Request([i], 30, draft_tokens=5) for i in range(4)]
    for request in requests:
        engine.submit(request)
    while blocks := engine.step():
        assert sum(len(each.tokens) for each in blocks) <= 16
    assert [each.token_ids for each in requests] == [
        self_drafting.generate(each.prompt, max_tokens=30, draft_tokens=0).token_ids for each in requests
    ]


def test_masks_that_come_late_give_the_same_tokens_and_failures(half_right, monkeypatch):
    def outputs(engine):
        grammars = [None, Alternating(), None, Alternating(most=5), None, Alternating()]
        requests = [Request([i, 9], 14, draft_tokens=i % 4, grammar=x) for i, x in enumerate(grammars)]
        finished(engine, *requests)
        engine.check_integrity()
        return [(each.token_ids, each.error) for each in requests]

    found = outputs(overlapped(half_right, monkeypatch))
    assert found == outputs(Engine(rounds_of(half_right)))
    assert not any(each % 2 for each in found[1][0][::2]) and any(each % 2 for each in found[1][0])
    assert (len(found[3][0]), found[3][1]) == (5, "out of fuel")


def test_a_grammar_does_not_follow_a_round_in_which_it_was_pre_empted(half_right, monkeypatch):
    monkeypatch.setattr(rounds_of(half_right).memory, "pages", 8)
    engine = overlapped(half_right, monkeypatch)
    requests = [Request([i], 80, draft_tokens=0, grammar=Alternating() if i > 1 else None) for i in range(4)]
    finished(engine, *requests)
    assert engine.totals.preemptions and [each.grammar.count for each in requests[2:]] == [80, 80]
