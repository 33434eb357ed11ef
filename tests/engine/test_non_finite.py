"""A row that is not finite harms only the rows that see it, and a request that needs it fails."""

import math

import pytest
import torch
from kit import block, rounds_of, tiny, tokens
from overlap_kit import overlapped

import specc
from specc.runtime.engine.request import Request, SamplingParams
from specc.runtime.engine.rounds import Block
from specc.runtime.errors import SpeccError

BAD = 99  # not among the tokens of the compiler's check
PROMPT = tokens(9, vocabulary=BAD)
pytestmark = pytest.mark.slow


def spoiled():
    model = tiny()
    with torch.no_grad():
        model.model.embed_tokens.weight[BAD] = math.nan
    return model


@pytest.fixture(
    scope="module",
    params=[
        {"backend": "torch"},
        {"weights": "bf16", "fusion": "looped"},
    ],
    ids=str,
)
def model(request):
    """The drafter has the same bad row."""
    with specc.compile(target := spoiled(), draft=target, max_draft_tokens=5, **request.param) as compiled:
        yield compiled


def plain_ids(model, count=8):
    ids = model.generate(PROMPT, max_tokens=count, draft_tokens=0).token_ids
    assert BAD not in ids
    return ids


@pytest.mark.parametrize("is_tree", [False, True])
def test_a_rejected_draft_leaves_no_trace(model, is_tree):
    plain, rounds = plain_ids(model), rounds_of(model)
    rounds.run([block(PROMPT, 0, len(PROMPT), [0])])
    given, parents = [*plain[:3], BAD, BAD], None
    if is_tree:  # the accepted branch lies after its bad siblings
        given, parents = [plain[0], BAD, BAD, *plain[1:3]], [-1, 0, 1, 0, 3]
    (first,) = rounds.run([Block(Request(PROMPT, 20), [0], len(PROMPT), given, 5, parents)])
    (second,) = rounds.run([Block(Request(PROMPT, 20), [0], len(PROMPT) + 3, plain[3:6], 3)])
    assert first.committed + second.committed == plain[1:7]


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_k": 5, "logprobs": True}])
@pytest.mark.parametrize("drafts", [0, 3])
def test_a_bad_prompt_is_an_error_and_its_pages_serve_the_next_request(model, options, drafts):
    expected = model.generate(PROMPT, max_tokens=8, draft_tokens=drafts)
    with pytest.raises(SpeccError, match="logits at position 39 are not finite"):
        model.generate([*[BAD] * 31, *PROMPT], draft_tokens=drafts, **options)
    model._engine.check_integrity()
    result = model.generate(PROMPT, max_tokens=8, draft_tokens=drafts)
    assert (result.token_ids, result.stats.rounds) == (expected.token_ids, expected.stats.rounds)


def test_scoring_fails_only_where_it_needs_a_bad_row(model):
    assert all(map(math.isfinite, model.score([*PROMPT, BAD])))
    with pytest.raises(SpeccError, match="logits at position 9 are not finite"):
        model.score([*PROMPT, BAD, 1])


def test_an_accepted_bad_token_fails_where_plain_decoding_does(model, monkeypatch):
    own, outcomes = model._engine, []
    carrying = overlapped(model, monkeypatch)
    cases = (own, 0, False), (own, 5, False), (own, 5, True), (carrying, 5, True), (own, None, True)
    for engine, drafts, tree in cases:
        requests = [
            Request(
                PROMPT,
                30,
                SamplingParams(1.0, logit_bias={BAD: 4.0}, seed=seed),
                draft_tokens=drafts,
                tree=tree,
            )
            for seed in range(6)
        ]
        for request in requests:
            engine.submit(request)
        while engine.step():
            engine.check_integrity()
        outcomes.append([(each.token_ids, each.finish_reason, each.error) for each in requests])
    assert all(each == outcomes[0] for each in outcomes)
    assert all(bool(error) == (BAD in ids[:29]) for ids, _, error in outcomes[0])
    assert sum(bool(error) and len(ids) > 2 for ids, _, error in outcomes[0]) > 1
    assert all(map(math.isfinite, engine._policy._calibration.odds.values()))
