"""Outputs that end inside an accepted block, or at the edge of the context."""

import pytest
from kit import generated, rounds_of, tokens

import specc
from specc.runtime.engine.request import Request, SamplingParams
from specc.tools.bench import bench
from specc.tools.prompts import PromptEntry

PROMPT = tokens(6)
NO_REPEATS = {"presence_penalty": 100.0}


def run(model, request):
    model._engine.submit(request)
    while not request.finish_reason:
        model._engine.step()
    return request.token_ids, request.finish_reason


@pytest.mark.parametrize("offset", range(9))
def test_an_end_id_at_each_offset_of_a_block(self_drafting, offset):
    endless = self_drafting.generate(PROMPT, max_tokens=20, **NO_REPEATS).token_ids
    request = Request(
        PROMPT, 20, SamplingParams(**NO_REPEATS), (endless[offset],), top_logprobs=0, draft_tokens=5
    )
    assert run(self_drafting, request) == (endless[: offset + 1], "stop")
    assert len(request.logprobs) == offset + 1


@pytest.mark.parametrize("count", range(1, 9))
def test_max_tokens_inside_a_block(self_drafting, target, count):
    result = self_drafting.generate(PROMPT, max_tokens=count, draft_tokens=5)
    assert (result.token_ids, result.finish_reason) == (generated(target, PROMPT, count), "length")


@pytest.mark.parametrize("least", [0, 1, 4, 8])
def test_a_minimum_length_counts_tokens(self_drafting, least):
    request = Request(
        PROMPT, 20, SamplingParams(logit_bias={7: 50.0}), (7,), min_tokens=least, draft_tokens=5
    )
    output, reason = run(self_drafting, request)
    assert (output.index(7), reason) == (least, "stop")


@pytest.mark.parametrize("room", range(1, 8))
def test_the_context_fills_with_no_write_past_the_sequence_s_pages(half_right, target, room):
    with specc.load(half_right.artifact.path) as model:
        prompt = tokens(160 - room)
        result = model.generate(prompt, max_tokens=50, draft_tokens=5)
        assert (result.token_ids, result.finish_reason) == (generated(target, prompt, room), "length")
        assert not any(state[6:].any() for state in rounds_of(model).memory.state.values())


def test_a_prompt_that_fills_the_context_is_refused(half_right):
    with pytest.raises(specc.SpeccError, match="too long"):
        half_right.generate(tokens(160))


@pytest.mark.slow
def test_a_prompt_of_several_chunks_and_a_drafter_that_catches_up(target):
    prompt = tokens(700)
    with specc.compile(target, draft=target, context=800, max_draft_tokens=2) as model:
        expected = generated(target, prompt, 19)
        result = model.generate(prompt, max_tokens=19, draft_tokens=2)
        assert (result.token_ids, result.stats.tokens_per_round) == (expected, 3)

        request = Request(prompt, 19, draft_tokens=0)
        model._engine.submit(request)
        while len(request.token_ids) < 2:
            model._engine.step()
        request.draft_tokens = 2
        while not request.finish_reason:
            model._engine.step()
        assert request.token_ids == expected
        # 702 unread positions take three rounds.
        assert [each.accepted for each in request.verifications][:7] == [0, 0, 0, 0, 2, 2, 2]


@pytest.mark.slow
def test_bench_reports_acceptance_by_prompt_length(target):
    entries = [PromptEntry(tokens(length), "any", "here") for length in (500, 4000, 16000)]
    with specc.compile(target, draft=target, context=16100, max_draft_tokens=2, draft_window=600) as model:
        report = bench(model, entries, max_tokens=13, draft_tokens=2)
    rates = {name: each["tokens_per_round"] for name, each in report["lengths"].items()}
    assert list(rates) == ["up to 512 tokens", "up to 4096 tokens", "up to 16384 tokens"]
    # The drafter is the target, until its window hides part of the prompt.
    assert report["identical"] and rates["up to 512 tokens"] == 3 > rates["up to 16384 tokens"]
