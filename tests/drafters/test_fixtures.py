"""Every released format against the outputs of its authors' code."""

import numpy as np
import pytest
from drafter_kit import NAMES, draft_logits, expected_of, observed
from kit import FIXTURES, block, needs_fixtures, rounds_of, tokens
from tiers import in_tiers

from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import Block

pytestmark = needs_fixtures
# The reference back end reads every format, so kernels need only each kind of arithmetic.
FUSED_IN_CI = ["dflash_zlab_sliding", "dspark_deepspec_rnn", "eagle3_speculators_norms"]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4, rtol=0)


def follow_upstream(model, expected):
    prompt, (count, drafts) = expected["prompt"].tolist(), expected["draft_tokens"].shape
    assert model.artifact.manifest["options"]["max_draft_tokens"] >= drafts
    request, memory = Request(prompt, 100, draft_tokens=drafts, top_logprobs=0), rounds_of(model).memory
    model._engine.submit(request)
    model._engine.step()
    if "tap0" in memory.buffers:
        taps = [memory.live(f"tap{i}") for i in range(len(model.artifact.manifest["drafter"]["taps"]))]
        assert_close(np.concatenate(taps, 1), expected["prompt_features"])
    for i in range(count):
        assert_close(draft_logits(model, drafts)[0], expected["draft_logits"][i])
        if "confidence_logits" in expected:
            assert_close(
                memory.live("confidences")[0, :drafts], 1 / (1 + np.exp(-expected["confidence_logits"][i]))
            )
        model._engine.step()
        assert_close(memory.live("logits"), expected["target_logits"][i])
    model._engine.cancel(request)
    assert [each.drafted for each in request.verifications] == expected["draft_tokens"].tolist()
    assert [each.accepted for each in request.verifications] == expected["accepted"].tolist()
    assert prompt + request.token_ids == expected["tokens"].tolist()


def drafts_do_not_depend_on_the_route(model, drafts):
    """Chunks, neighbours, pauses, trees and every number accepted give the bits of one pass over the text."""
    rounds, prompt, other = rounds_of(model), tokens(23, vocabulary=300), tokens(200, 1, vocabulary=300)
    text = prompt + model.generate(prompt, max_tokens=145, draft_tokens=0, ignore_eos=True).token_ids
    pages, start = range(10, 16), len(prompt)
    rounds.run([block(text, 0, 9, pages, scored=0, draft_steps=drafts)])
    rounds.run([block(text, 9, start, pages, scored=1, draft_steps=drafts)])
    for turn, accepted in enumerate([drafts, 1, *range(drafts)]):
        right = text[start : start + accepted + 1]
        wrong = [(text[start + accepted + 1] + 1) % 300] * (drafts - accepted)
        ours = Block(Request(prompt, 999), pages, start, right + wrong, drafts + 1, draft_steps=drafts)
        if turn == 1:
            ours.draft_steps = 0
        elif accepted == 2:
            ours.tokens = [right[0], (right[1] + 1) % 300, *right[1:]]
            ours.parents, ours.scored = [-1, 0, 0, 2], 4
        neighbour = block(other, 5 * turn, 5 * turn + 5, range(20, 26), scored=1, draft_steps=2)
        _, outcome = rounds.run([neighbour, ours])
        start += accepted + 1
        assert outcome.committed == text[start - accepted : start + 1]
        if ours.draft_steps:
            last_step = rounds.memory.live(f"draft_logits{drafts - 1}")[-1].copy()
            (one_pass,) = rounds.run([block(text, 0, start, range(6), scored=1, draft_steps=drafts)])
            assert outcome.drafts == one_pass.drafts
            assert np.array_equal(last_step, draft_logits(model, drafts)[0, -1])


@pytest.mark.parametrize("name", in_tiers(NAMES, ["peagle_speculators"], FUSED_IN_CI))
def test_the_fused_kernels(name, tmp_path):
    expected, target = expected_of(name)
    with observed(target, FIXTURES / name, tmp_path / "out") as model:
        follow_upstream(model, expected)
        drafts_do_not_depend_on_the_route(model, expected["draft_tokens"].shape[1])
        prompts = [[5], tokens(300, vocabulary=300)]
        options = {"max_tokens": 12, "temperature": 0.9, "seed": 5, "ignore_eos": True}
        plain, *others = (model.generate(prompts, draft_tokens=n, **options) for n in (0, 1, "auto"))
        assert all(
            [each.token_ids for each in other] == [each.token_ids for each in plain] for other in others
        )


@pytest.mark.parametrize("name", in_tiers(NAMES, ["dflash_zlab"]))
def test_the_reference_back_end_and_the_taps(name, tmp_path, no_probe):
    expected, target = expected_of(name)
    with observed(target, FIXTURES / name, tmp_path / "out", backend="torch", fusion="separate") as model:
        assert "tap0" in rounds_of(model).memory.buffers
        follow_upstream(model, expected)
