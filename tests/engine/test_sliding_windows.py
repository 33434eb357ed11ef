"""Sliding-window layers free their pages, and give the bits that they give when they keep them all."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from kit import rounds_of, tiny, tokens
from tiers import beyond_ci

import specc
from specc.compiler.pipeline import build_program
from specc.compiler.settings import Settings
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.request import Request, SamplingParams

pytestmark = pytest.mark.usefixtures("no_probe")
FEW_TOKENS = dict.fromkeys((3, 5, 8), 30.0)  # with this bias prompt lookup is often right, and often wrong
OPTIONS = {"max_draft_tokens": 5, "max_batch_tokens": 64, "max_sequences": 4}
WINDOW, LONG, SHORT = 40, 400, 280  # the short context is not twice a window and a chunk of prefill


@pytest.fixture(scope="module")
def source():
    layers = ["sliding_attention", "full_attention"]
    return tiny("Qwen2", use_sliding_window=True, sliding_window=WINDOW, layer_types=layers)


@pytest.fixture(scope="module")
def model(source):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("specc.compiler.phases.artifact.probe", lambda *_: None)
        with specc.compile(source, draft="ngram", context=LONG, fusion="looped", **OPTIONS) as compiled:
            yield compiled


def request_for(prompt, count, drafts=5, tree=True, seed=0):
    sampling = SamplingParams(1.5, logit_bias=FEW_TOKENS, seed=seed)
    return Request(prompt, count, sampling, top_logprobs=2, draft_tokens=drafts, tree=tree)


def finished(engine, request):
    engine.submit(request)
    while engine.step():
        engine.check_integrity()
    return request


def assert_as_plain_with_every_page(model, *requests):
    """The reference engine is told of a window as long as the context, so it frees nothing."""
    rounds = rounds_of(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rounds, "plan", replace(rounds.plan, window=LONG))
        for each in filter(lambda x: x.token_ids, requests):
            plain = request_for(each.prompt, len(each.token_ids), 0, False, each.sampling.seed)
            assert finished(Engine(rounds), plain).token_ids == each.token_ids
            assert plain.logprobs == each.logprobs[: len(plain.logprobs)] or each.top_logprobs is None


@pytest.mark.parametrize(("context", "kind"), [(LONG, "window_pages"), (SHORT, "pages")])
def test_only_a_cache_that_it_would_halve_moves_to_pages_of_its_own(source, context, kind):
    state = build_program(source, "ngram", Settings(context=context, **OPTIONS)).state()
    assert [state[f"target.cache{layer}"].extent for layer in (0, 1)] == [kind, "pages"]


@pytest.mark.slow
def test_a_long_text_touches_only_a_window_of_memory(source, model):
    with specc.load(model.artifact.path, prefix_cache=False) as fresh:
        prompt = tokens(300)
        answer = fresh.generate(prompt, max_tokens=90, draft_tokens=5, logprobs=True)
        assert fresh.score(prompt + answer.token_ids)[299:] == [each.logprob for each in answer.logprobs]
        state, plan = rounds_of(fresh).memory.state, fresh.artifact.plan
        touched = [int(state[f"target.cache{layer}"].any(1).sum()) for layer in (0, 1)]
    assert touched[0] <= plan.window_pages_per_sequence == 5 and touched[1] == 13
    with torch.no_grad():
        expected = (
            source(torch.tensor([prompt + answer.token_ids])).logits[0, 299:-1].log_softmax(-1).amax(-1)
        )
    np.testing.assert_allclose([each.logprob for each in answer.logprobs], expected, atol=2e-4)


@pytest.mark.slow
def test_any_history_gives_each_request_its_own_output(model):
    chooser, rounds, requests = random.Random(0), rounds_of(model), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rounds.memory, "window_pages", 10)
        engine = Engine(rounds, idle_pages=30)
    for _ in range(600):
        if (event := chooser.random()) < 0.2 and len(engine.waiting) < 3:
            prompt = tokens(200)[: chooser.choice([0, 0, 45, 130, 200])] + tokens(3, chooser.randrange(4))
            drafts, tree = chooser.choice([(0, False), (2, False), (5, True)])
            requests.append(request_for(prompt, chooser.randint(1, 120), drafts, tree, chooser.randrange(3)))
            engine.submit(requests[-1])
        elif event < 0.21 and requests:
            engine.cancel(chooser.choice(requests[-4:]))
        else:
            engine.step()
        engine.check_integrity()
    assert engine.totals.preemptions and max(each.cached_tokens or 0 for each in requests) >= 128
    assert_as_plain_with_every_page(model, *requests)


@pytest.mark.slow
def test_looped_rounds_and_timings_disturb_no_window(model, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECC_CACHE", str(tmp_path))
    monkeypatch.setattr("specc.runtime.speculation.profiler._SECONDS", 0)
    with specc.load(model.artifact.path) as fresh:
        fresh._engine.submit(request := replace(request_for(tokens(70), 300, tree=False), top_logprobs=None))
        for _ in range(3):
            fresh._engine.step()
        assert len(request.token_ids) > 7  # which one round could not give
        finished(fresh._engine, replace(request_for(tokens(4), 4), draft_tokens=None))
    assert list(tmp_path.glob("costs/*")) and request.finish_reason
    assert_as_plain_with_every_page(model, request)


@pytest.mark.slow
def test_cache_gb_holds_a_longer_text_than_it_would_with_every_page(model):
    plan = model.artifact.plan
    assert model.artifact.manifest["memory"]["state_per_sequence"] == 5 * plan.window_page_bytes
    room = 13 * plan.page_bytes + 6 * plan.window_page_bytes
    with specc.load(model.artifact.path, cache_gb=(room + 1) / 1e9) as small:
        assert len(rounds_of(small).memory.pool) - 4096 - plan.unit_bytes("table") <= room
        ours, theirs = (each.generate(tokens(300), max_tokens=9, draft_tokens=0) for each in (small, model))
    assert ours.token_ids == theirs.token_ids


@beyond_ci
def test_a_gpu_gives_the_same_tokens_after_a_hit(source, model, gpu_backend):
    options = {"device": "cuda", "backend": gpu_backend, "context": LONG}
    with specc.compile(source, **options, **OPTIONS) as on_gpu:
        assert on_gpu.artifact.plan.window == WINDOW
        for prompt in (tokens(133), [*tokens(133)[:130], 1]):
            ours, theirs = (each.generate(prompt, max_tokens=3, draft_tokens=0) for each in (on_gpu, model))
            assert ours.token_ids == theirs.token_ids
        assert on_gpu._engine.totals.cached_tokens == 128
