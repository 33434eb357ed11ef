"""A prompt's log-probabilities are transformers', and scoring changes nothing else."""

import math

import numpy as np
import pytest
import torch
from kit import drafted, rounds_of, tiny, tokens

import specc
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.request import Request
from specc.runtime.errors import SpeccError


class Unchecked:
    """The compiler's check would refuse a model that gives NaN on every text."""

    tokens = (0,)

    def __init__(self, *_):
        pass

    def __getattr__(self, name):
        return lambda *_, **__: 0.0


@torch.no_grad()
def expected_logprobs(source, text):
    return source(torch.tensor([text])).logits[0, :-1].log_softmax(1)


def test_scores_are_those_of_transformers_across_chunks_and_after_a_cached_prefix(target, half_right):
    """Together they have more rows than a round has logits."""
    texts = [tokens(159), tokens(150, 1), tokens(159)[:64], [7, 8], [7]]
    half_right.generate(texts[0], max_tokens=1, draft_tokens=0)
    for text, scores in zip(texts, half_right.score(texts), strict=True):
        expected = expected_logprobs(target, text)[range(len(text) - 1), text[1:]]
        np.testing.assert_allclose(scores, expected, atol=1e-4)
        assert half_right.score(text) == scores


def test_a_generated_text_scores_as_it_was_generated(half_right):
    answer = half_right.generate([5], max_tokens=60, temperature=1.5, seed=0, top_logprobs=3, draft_tokens=4)
    options = {"max_tokens": 0, "prompt_logprobs": 3, "logit_bias": {1: 50}, "repetition_penalty": 2}
    result = half_right.generate([5, *answer.token_ids], stop_token_ids=answer.token_ids[:5], **options)
    assert result.prompt_logprobs == answer.logprobs
    assert (result.token_ids, result.finish_reason, result.stats.tokens_per_second) == ([], "length", 0)
    assert result.to_json()["prompt_logprobs"] == answer.to_json()["logprobs"]


def test_scoring_a_prompt_leaves_its_answer_and_drafts_alone(half_right):
    options = {"max_tokens": 20, "draft_tokens": 3, "temperature": 0.8, "seed": 1, "logprobs": True}
    scored, usual = (half_right.generate(tokens(70, 2), prompt_logprobs=top, **options) for top in (4, None))
    assert (scored.logprobs, drafted(scored)) == (usual.logprobs, drafted(usual))
    assert (len(scored.prompt_logprobs), usual.prompt_logprobs) == (69, None)


def test_a_pre_empted_prompt_goes_on_from_its_cached_pages(half_right, monkeypatch):
    text = tokens(150, 3)
    expected, rounds = half_right.score(text), rounds_of(half_right)
    monkeypatch.setattr(rounds, "max_rows", 50)
    monkeypatch.setattr(rounds, "max_scored", 50)
    engine = Engine(rounds, idle_pages=9)
    engine.submit(request := Request(text, 0, draft_tokens=0, prompt_top_logprobs=0))
    engine.step()
    engine.cancel(request)
    engine.submit(request)
    assert [(each.start, each.watched) for each in engine.step()] == [(32, range(18, 50))]
    while engine.step():
        engine.check_integrity()
    assert [each.logprob for each in request.prompt_logprobs] == expected


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tvm", "torch"])
@pytest.mark.usefixtures("no_probe")
def test_one_logit_that_is_not_finite_is_never_hidden(backend, monkeypatch):
    """A token that is ruled out scores minus infinity. A NaN fails the row, as it does in generation."""
    monkeypatch.setattr("specc.compiler.phases.artifact.Check", Unchecked)
    for value in (-math.inf, math.nan):
        source = tiny("Phi", num_hidden_layers=1)
        with torch.no_grad():
            source.lm_head.bias[9] = value
        with specc.compile(source, backend=backend, max_draft_tokens=1) as model:
            if math.isnan(value):
                with pytest.raises(SpeccError, match="position 0 are not finite"):
                    model.score([1, 2, 3])
            else:
                expected = expected_logprobs(source, [1, 9, 3])[[0, 1], [9, 3]]
                np.testing.assert_allclose(model.score([1, 9, 3]), expected, atol=1e-4)
