"""Arrivals, cancellations, pre-emption and the prefix cache change no output and lose no page."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from kit import drafted, rounds_of, tokens
from random_drafters import drafter_of, small_target
from tiers import in_tiers

import specc
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.request import Request, SamplingParams


@pytest.fixture(
    scope="module", params=["small model", "eagle3", pytest.param("dspark", marks=pytest.mark.slow)]
)
def model(request, half_right):
    if request.param == "small model":
        yield half_right
    else:
        with specc.compile(small_target(), draft=drafter_of(request.param)) as compiled:
            yield compiled


def finished(engine, *requests):
    for request in requests:
        engine.submit(request)
    while engine.step():
        pass
    return requests[0]


def anew(request, **changes):
    outputs = {name: [] for name in ("token_ids", "logprobs", "prompt_logprobs", "verifications")}
    return replace(request, finish_reason=None, **outputs, **changes)


def any_request(chooser):
    prompt = tokens(100, int(chooser.random() < 0.2))[: chooser.choice([0, 0, 31, 32, 33, 40, 64])]
    prompt += tokens(chooser.randint(1, 9), chooser.randrange(4))
    sampling = SamplingParams(chooser.choice([0, 0.8]), frequency_penalty=0.3, seed=chooser.randrange(9))
    drafts, tree = chooser.choice([(0, False), (2, False), (5, True), (None, True), (None, False)])
    count, scored = chooser.choice([(chooser.randint(1, 80), each) for each in (None, None, 0, 3)] + [(0, 2)])
    return Request(prompt, count, sampling, (7,), 0, 1, drafts, tree, prompt_top_logprobs=scored)


@pytest.mark.parametrize("seed", in_tiers([0, 1, 2]))
def test_any_history_gives_each_request_its_own_output(model, seed, monkeypatch):
    chooser, rounds, requests = random.Random(seed), rounds_of(model), []
    monkeypatch.setattr(rounds.memory, "pages", 9)
    engine = Engine(rounds, idle_pages=chooser.choice([3, 9]))
    # Pacing follows the clock, so only this opening is sure to hit the cache and to overflow it.
    requests += [Request(tokens(100)[:40], 100, top_logprobs=1, draft_tokens=2) for _ in range(4)]
    finished(engine, requests[0])
    finished(engine, *requests[1:])
    assert engine.totals.preemptions and engine.totals.cached_tokens
    for _ in range(400):
        if (event := chooser.random()) < 0.2 and len(engine.waiting) < 5:
            requests.append(any_request(chooser))
            engine.submit(requests[-1])
        elif event < 0.23 and requests:
            engine.cancel(chooser.choice(requests[-8:]))
        else:
            engine.step()
        engine.check_integrity()
    while engine.step():
        pass
    assert not (engine.waiting or engine.running)
    assert engine.state.pool.free == 9
    for request in requests:
        alone = finished(Engine(rounds), anew(request, draft_tokens=0, tree=False))
        count = None if request.finish_reason else len(request.token_ids)
        assert (request.token_ids, request.logprobs) == (alone.token_ids[:count], alone.logprobs[:count])
        count = None if request.finish_reason else len(request.prompt_logprobs)
        assert request.prompt_logprobs == alone.prompt_logprobs[:count]


@pytest.mark.parametrize(("shared", "found"), [(100, 96), (65, 64), (64, 32), (63, 32)])
def test_a_cache_hit_gives_the_drafts_of_a_cold_run(model, shared, found):
    """An EAGLE's entry depends on the next token, so a page is shared only if that one is too."""
    first, options = tokens(100), {"max_tokens": 30, "draft_tokens": 2}
    second = first[:shared] + [(each + 1) % 100 for each in first[shared:]]
    rounds_of(model)
    cold = model.generate(second, **options)
    rounds_of(model)
    model.generate(first, max_tokens=30, draft_tokens=0)
    model.generate(first, **options)
    warm = model.generate(second, **options)
    assert (cold.stats.cached_tokens, warm.stats.cached_tokens) == (0, found)
    assert (warm.token_ids, drafted(warm)) == (cold.token_ids, drafted(cold))


def test_a_long_prompt_is_read_in_chunks_while_the_others_decode(half_right):
    engine, talking = Engine(rounds_of(half_right)), Request([1], 50, draft_tokens=0)
    engine.submit(talking)
    engine.step()
    engine.submit(Request(tokens(150), 5, draft_tokens=0))
    assert [[len(block.tokens) for block in engine.step()] for _ in range(3)] == [[1, 96], [1, 54], [1, 1]]


def test_threads_share_a_model_with_a_small_cache(half_right):
    def answer(model, seed):
        return model.generate(tokens(40, seed), max_tokens=90, temperature=1, seed=seed).token_ids

    with specc.load(half_right.artifact.path, cache_gb=2e-4) as small, ThreadPoolExecutor(8) as pool:
        assert small._engine.state.pool.total < 20
        together = list(pool.map(answer, [small] * 16, range(16)))
    assert together == [answer(half_right, seed) for seed in range(16)]
    with pytest.raises(specc.SpeccError, match="cache_gb is too small"):
        specc.load(half_right.artifact.path, cache_gb=1e-9)


def test_requests_go_on_after_a_reset(half_right):
    engine, request = Engine(rounds_of(half_right), idle_pages=4), Request(tokens(40), 20, draft_tokens=2)
    engine.submit(request)
    engine.step(), engine.step()
    engine.reset()
    assert not engine.running and engine.state.free_positions == engine.state.max_positions
    engine.submit(request)
    while engine.step():
        engine.check_integrity()
    assert request.token_ids == half_right.generate(request.prompt, max_tokens=20).token_ids
