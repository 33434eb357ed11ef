"""What the options mean, against the source model."""

import numpy as np
import pytest
import torch
from kit import VOCABULARY, block, mask, rounds_of, tokens

from specc.runtime.engine.request import Request, SamplingParams
from specc.runtime.engine.rounds import Block

PROMPT = tokens(4)


@torch.no_grad()
def next_logits(target, text):
    return target(torch.tensor([text])).logits[0, -1]


def test_frequencies_match_the_target_at_every_position_of_a_block(half_right, target):
    allowed, seeds = [5, 6, 7], 12000
    bias = {token: 0.0 if token in allowed else -1e4 for token in range(VOCABULARY)}
    engine = half_right._engine
    requests = [
        Request(PROMPT, 4, SamplingParams(2.0, logit_bias=bias, seed=seed), draft_tokens=2)
        for seed in range(seeds)
    ]
    for request in requests:
        engine.submit(request)
    while not all(request.finish_reason for request in reversed(requests)):
        engine.step()

    chances = {(): 1.0}
    for _ in range(4):
        chances = {
            (*text, token): chance * float(each)
            for text, chance in chances.items()
            for token, each in zip(
                allowed, (next_logits(target, [*PROMPT, *text])[allowed] / 2).softmax(0), strict=True
            )
        }
    outputs = [tuple(request.token_ids) for request in requests]
    chi_squared = sum((outputs.count(text) - seeds * p) ** 2 / (seeds * p) for text, p in chances.items())
    assert chi_squared < 135  # one run in 10,000 at 80 degrees of freedom
    assert {request.verifications[0].accepted for request in requests} == {0, 1, 2}


def test_penalties_see_the_tokens_of_their_own_block(self_drafting, target):
    options = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": -1.5}
    text = list(PROMPT)
    for _ in range(40):
        logits = next_logits(target, text)
        for token in set(text):
            logits[token] *= 1.3 if logits[token] < 0 else 1 / 1.3
            if times := text[len(PROMPT) :].count(token):
                logits[token] -= 0.7 * times - 1.5
        text.append(int(logits.argmax()))
    assert self_drafting.generate(PROMPT, max_tokens=40, draft_tokens=5, **options).token_ids == text[4:]


def test_min_p_holds_at_every_position(self_drafting, target):
    output = self_drafting.generate(PROMPT, max_tokens=40, draft_tokens=5, min_p=0.4, seed=0).token_ids
    ratios = []
    for i, token in enumerate(output):
        logits = next_logits(target, PROMPT + output[:i])
        ratios.append(float((logits[token] - logits.max()).exp()))
    assert 0.4 <= min(ratios) < 0.7


def test_logprobs_come_from_the_row_that_chose_each_token(half_right, target):
    result = half_right.generate(
        PROMPT, max_tokens=20, draft_tokens=4, top_logprobs=4, temperature=1.5, seed=2
    )
    assert [entry.token_id for entry in result.logprobs] == result.token_ids
    for i, entry in enumerate(result.logprobs):
        expected = next_logits(target, PROMPT + result.token_ids[:i]).log_softmax(0)
        assert entry.logprob == pytest.approx(float(expected[entry.token_id]), abs=1e-4)
        assert [token for token, _ in entry.top] == expected.topk(4).indices.tolist()
        assert [value for _, value in entry.top] == pytest.approx(expected.topk(4).values.tolist(), abs=1e-4)


def test_each_row_has_its_own_mask_and_an_illegal_draft_is_rejected(half_right, target):
    plain = half_right.generate(PROMPT, max_tokens=5).token_ids
    allowed = np.arange(VOCABULARY) != plain[3]
    masks = {0: np.arange(VOCABULARY) == plain[1], 2: allowed}
    rounds = rounds_of(half_right)
    rounds.run([block(PROMPT, 0, 4, [0])])
    (outcome,) = rounds.run(
        [
            Block(
                Request(PROMPT, 20),
                [0],
                4,
                plain,
                scored=5,
                masks={row: mask(each) for row, each in masks.items()},
            )
        ]
    )
    runner_up = int(next_logits(target, PROMPT + plain[:3]).topk(2).indices[1])
    assert outcome.committed == [*plain[1:3], runner_up]


def test_penalties_follow_the_ancestors_of_a_tree_row(half_right):
    sampling = {"frequency_penalty": 3.0, "logit_bias": {8: 30.0, 9: 29.0}}
    plain = half_right.generate(PROMPT, max_tokens=5, draft_tokens=0, **sampling).token_ids
    rounds, request = rounds_of(half_right), Request(PROMPT, 20, SamplingParams(**sampling))
    rounds.run([block(PROMPT, 0, 4, [0])])
    # A wrong branch full of the favoured token comes first.
    drafts, parents = [plain[0], 1, *[plain[4]] * 6, *plain[1:4]], [-1, *range(7), 0, 8, 9]
    (outcome,) = rounds.run([Block(request, [0], 4, drafts, len(drafts), parents)])
    assert outcome.committed == plain[1:]
