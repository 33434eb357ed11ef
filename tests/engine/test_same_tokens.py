"""Drafters, draft lengths, batches and fusion change only the speed."""

import os

import pytest
from kit import VOCABULARY, drafted, generated, rounds_of, tiny, tokens

import specc
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.request import Request

OPTIONS = [
    {},
    {"temperature": 0.7, "seed": 1},
    {"temperature": 1.3, "seed": 2**63 + 5, "top_k": 20, "top_p": 0.8, "min_p": 0.02},
    {"repetition_penalty": 1.4, "frequency_penalty": 0.6, "presence_penalty": 0.5},
    {"temperature": 1.0, "seed": 4, "logit_bias": {3: 4.0, 9: -100}, "frequency_penalty": 1.0},
]
PROMPT = tokens(9)


@pytest.mark.parametrize("options", OPTIONS)
def test_every_draft_length_gives_the_plain_ids(half_right, options):
    plain = half_right.generate(PROMPT, max_tokens=90, draft_tokens=0, **options)
    assert not any(drafted(plain))
    for drafts in (1, 2, 5, "auto"):
        result = half_right.generate(PROMPT, max_tokens=90, draft_tokens=drafts, **options)
        assert result.token_ids == plain.token_ids
        if drafts != "auto":
            assert {len(each) for each in drafted(result)} == {drafts}
            assert {0, drafts} <= {each.accepted for each in result.stats.rounds}


@pytest.mark.parametrize("options", OPTIONS)
def test_a_tree_gives_the_plain_ids_in_fewer_rounds_than_a_chain(half_right, options):
    prompts = [tokens(9, seed) for seed in range(8)]
    plain, chains, trees = (
        half_right.generate(prompts, max_tokens=90, draft_tokens=drafts, tree=tree, **options)
        for drafts, tree in ((0, False), (5, False), (5, True))
    )
    assert [each.token_ids for each in trees] == [each.token_ids for each in plain]
    assert any("parents" in each for each in trees[0].stats.rounds)
    assert sum(len(each.stats.rounds) for each in trees) < sum(len(each.stats.rounds) for each in chains)


@pytest.mark.parametrize("options", OPTIONS)
def test_the_target_accepts_all_of_its_own_drafts(self_drafting, options):
    result = self_drafting.generate(PROMPT, max_tokens=61, draft_tokens=5, **options)
    assert [each.accepted for each in result.stats.rounds] == [5] * 10


def test_a_small_model_drafts_what_it_would_have_generated(half_right, near_miss):
    result, done = half_right.generate(PROMPT, max_tokens=30, draft_tokens=4), 1
    for each in result.stats.rounds:
        assert each.drafted == generated(near_miss, PROMPT + result.token_ids[:done], 4)
        done += each.accepted + 1


@pytest.mark.parametrize("options", OPTIONS[:3])
def test_a_batch_larger_than_a_round_gives_each_prompt_its_own_ids(half_right, options):
    prompts = [tokens(1 + 7 * i, seed=i) for i in range(21)]
    alone = [half_right.generate(each, max_tokens=18, draft_tokens=3, **options) for each in prompts]
    together = half_right.generate(prompts, max_tokens=18, draft_tokens=3, **options)
    assert [each.token_ids for each in together] == [each.token_ids for each in alone]
    assert list(map(drafted, together)) == list(map(drafted, alone))
    assert half_right._engine.state.pool.free == rounds_of(half_right).memory.pages


def test_requests_wait_for_pages_and_differ_in_their_options(half_right, monkeypatch):
    monkeypatch.setattr(rounds_of(half_right).memory, "pages", 6)
    engine = Engine(rounds_of(half_right))
    requests = [Request(tokens(20 + 9 * i, i), 25, draft_tokens=[0, 2, None][i % 3]) for i in range(9)]
    for request in requests:
        engine.submit(request)
    engine.cancel(requests.pop())
    while not all(request.finish_reason for request in requests):
        engine.step()
    assert engine.state.pool.free == 6
    for request in requests:
        assert request.token_ids == half_right.generate(request.prompt, max_tokens=25).token_ids


@pytest.mark.parametrize("variant", [{"fusion": "separate"}, {"backend": "torch"}])
def test_other_builds_give_the_same_rounds(half_right, target, near_miss, variant):
    prompts = [PROMPT, tokens(40)]
    with specc.compile(target, draft=near_miss, max_draft_tokens=5, **variant) as other:
        for options in OPTIONS:
            ours, theirs = (
                each.generate(prompts, max_tokens=20, draft_tokens=3, **options)
                for each in (half_right, other)
            )
            assert [(each.token_ids, drafted(each)) for each in ours] == [
                (each.token_ids, drafted(each)) for each in theirs
            ]


@pytest.mark.parametrize(
    ("sequences", "rows"),
    [(3, 64), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(48, 400), (1, 64)])],
)
@pytest.mark.slow
def test_batch_limits_change_no_token(half_right, target, near_miss, sequences, rows, no_probe, monkeypatch):
    limits, sizes = {"max_sequences": sequences, "max_batch_tokens": rows}, []
    prompts = [tokens(130), *(tokens(1 + i % 12, seed=i) for i in range(50))]
    with specc.compile(target, draft=near_miss, max_draft_tokens=5, **limits) as model:
        run = rounds_of(model).run
        monkeypatch.setattr(rounds_of(model), "run", lambda blocks: sizes.append(blocks) or run(blocks))
        for drafts, options in zip((0, 5, "auto"), OPTIONS, strict=False):
            ours, theirs = (
                each.generate(prompts, max_tokens=12, logprobs=True, draft_tokens=drafts, **options)
                for each in (model, half_right)
            )
            assert [each.logprobs for each in ours] == [each.logprobs for each in theirs]
    assert max(map(len, sizes)) == sequences
    assert max(sum(len(block.tokens) for block in each) for each in sizes) == rows


def test_a_fused_round_is_one_call(half_right, monkeypatch):
    library, calls = rounds_of(half_right).executor._library, []
    replay = library.specc_replay
    monkeypatch.setattr(library, "specc_replay", lambda *arguments: calls.append(1) or replay(*arguments))
    result = half_right.generate(PROMPT, max_tokens=30, draft_tokens=5)
    assert len(calls) == 1 + len(result.stats.rounds)


@pytest.mark.parametrize(
    "vocabulary", [VOCABULARY + 27, pytest.param(VOCABULARY - 20, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_a_drafter_with_other_padding_and_fewer_positions(half_right, target, vocabulary):
    drafter = tiny("GPT2", vocab_size=vocabulary, max_position_embeddings=16, num_hidden_layers=1)
    with specc.compile(target, draft=drafter, draft_weights="bf16", max_draft_tokens=2) as model:
        for options in OPTIONS:
            result = model.generate(PROMPT, max_tokens=60, draft_tokens=2, **options)
            assert result.token_ids == half_right.generate(PROMPT, max_tokens=60, **options).token_ids
            assert max(map(max, drafted(result))) < VOCABULARY


def test_a_drafter_that_is_the_target_adds_no_matrices(self_drafting, half_right):
    shared, apart = (each.artifact.manifest["memory"]["weights"] for each in (self_drafting, half_right))
    assert shared < 0.6 * apart


def test_a_forked_process_can_generate(half_right):
    expected = half_right.generate(PROMPT, max_tokens=9).token_ids
    if (child := os.fork()) == 0:
        os._exit(half_right.generate(PROMPT, max_tokens=9).token_ids != expected)
    assert os.waitpid(child, 0)[1] == 0
