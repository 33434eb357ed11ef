"""Several rounds in one call are the very rounds that `fused` takes."""

import pytest
from kit import drafted, rounds_of, tokens

import specc
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.request import Request

PROMPT = tokens(9)


@pytest.fixture(scope="module")
def looped(target, near_miss):
    with specc.compile(target, draft=near_miss, max_draft_tokens=5, fusion="looped") as model:
        yield model


@pytest.mark.parametrize(
    "options",
    [
        {"draft_tokens": 5, "max_tokens": 160},
        {"draft_tokens": 1, "temperature": 0.9, "seed": 3, "frequency_penalty": 0.5},
        {"draft_tokens": 3, "logprobs": True},
    ],
)
def test_a_ragged_batch_takes_the_same_rounds(looped, half_right, options):
    prompts = [tokens(1 + 8 * i, seed=i) for i in range(19)]
    for each in (looped, half_right):
        each._engine.state.forget_prefixes()  # a cached prefix changes when the drafter catches up
    ours, theirs = (each.generate(prompts, **{"max_tokens": 30} | options) for each in (looped, half_right))
    assert [(x.token_ids, drafted(x), x.logprobs) for x in ours] == [
        (x.token_ids, drafted(x), x.logprobs) for x in theirs
    ]
    assert looped._engine.state.pool.free == rounds_of(looped).memory.pages


def test_one_call_takes_eight_rounds(looped, monkeypatch):
    library, calls = rounds_of(looped).executor._library, []
    replay = library.specc_replay
    monkeypatch.setattr(library, "specc_replay", lambda *arguments: calls.append(1) or replay(*arguments))
    rounds = len(looped.generate(PROMPT, max_tokens=100, draft_tokens=2).stats.rounds)
    assert len(calls) == 1 + -(-rounds // 8) < rounds


def test_the_graph_stops_at_every_end(looped):
    plain, engine = (
        looped.generate(PROMPT, max_tokens=30, draft_tokens=0).token_ids,
        Engine(rounds_of(looped)),
    )
    for place, token in enumerate(plain):
        by_length, by_id = Request(PROMPT, place + 1, draft_tokens=4), Request(PROMPT, 99, draft_tokens=4)
        by_id.end_ids = [token]
        for request in (by_length, by_id):
            engine.submit(request)
        while engine.step():
            pass
        assert (by_length.token_ids, by_length.finish_reason) == (plain[: place + 1], "length")
        assert (by_id.token_ids, by_id.finish_reason) == (plain[: plain.index(token) + 1], "stop")
