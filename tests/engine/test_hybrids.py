"""Recurrent layers keep the promise of the same bits. The states decay slowly, so that history matters."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from census.instances import tiny_instance
from census.trial import reference_logits
from kit import block, logits_through, rounds_of, tiny, tokens
from random_drafters import drafter_of
from tiers import beyond_ci

import specc
from specc.runtime.engine.blocks import Block
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.request import Request, SamplingParams

pytestmark = pytest.mark.slow
PAGES = range(5)
FEW_TOKENS = dict.fromkeys((3, 5, 8), 30.0)  # with this bias any drafter is often right, and often wrong
BAD = 99  # its embedding is NaN; it is not among the tokens of the compiler's check


@pytest.fixture(
    scope="module",
    params=["qwen3_5_text", *(pytest.param(x, marks=beyond_ci) for x in ("lfm2", "falcon_h1", "mamba"))],
)
def source(request):
    model = tiny_instance(request.param, tie_word_embeddings=False)
    with torch.no_grad():
        model.get_input_embeddings().weight[BAD] = torch.nan
    return model


@pytest.fixture(scope="module")
def model(source):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("specc.compiler.phases.artifact.probe", lambda *_: None)
        drafter = tiny(num_hidden_layers=1)
        with specc.compile(source, draft=drafter, max_draft_tokens=7, context=160) as compiled:
            yield compiled


def text_of(count, seed=0):
    return tokens(count, seed, BAD)


def finished(engine, *requests):
    for request in requests:
        engine.submit(request)
    while engine.step():
        engine.check_integrity()
    return requests[0]


def request_for(prompt, count, drafts=7, tree=True, seed=0, **options):
    sampling = SamplingParams(1.5, logit_bias=FEW_TOKENS, seed=seed)
    return Request(prompt, count, sampling, top_logprobs=2, draft_tokens=drafts, tree=tree, **options)


def assert_as_plain(model, *requests):
    """Log-probabilities tell of a state that has drifted while the tokens still agree."""
    for each in requests:
        plain = Request(each.prompt, len(each.token_ids), each.sampling, top_logprobs=2, draft_tokens=0)
        if each.token_ids:
            assert finished(Engine(rounds_of(model)), plain).logprobs == each.logprobs


def test_a_prompt_is_scored_as_by_transformers_and_leaves_its_state_right(source, model):
    engine, text = Engine(rounds_of(model), idle_pages=99), text_of(140)
    first, again = (request_for(text, 12, prompt_top_logprobs=0) for _ in range(2))
    finished(engine, first)
    finished(engine, again, later := request_for(text, 12))
    expected = torch.as_tensor(reference_logits(source, text)).log_softmax(1)[range(139), text[1:]]
    np.testing.assert_allclose([each.logprob for each in first.prompt_logprobs], expected, atol=1e-3)
    assert again.prompt_logprobs == first.prompt_logprobs
    assert (again.cached_tokens, later.cached_tokens) == (0, 128)
    assert_as_plain(model, first, again, later)


def test_logits_are_those_of_transformers_and_depend_on_distant_tokens(source, model):
    text = text_of(150)
    expected, found = reference_logits(source, text), logits_through(model, text, [70, 1, 5, 74])
    np.testing.assert_allclose(found, expected, atol=1e-3 * expected.std())
    assert not np.array_equal(logits_through(model, [text[0] + 1, *text[1:]], [150])[-1], found[-1])


def test_any_chunking_on_any_number_of_threads(model):
    """Chunks of up to eight rows are logged and replayed, and longer ones enter the state at once."""
    text, chooser = text_of(150), random.Random(0)
    logits = logits_through(model, text, [1] * 150)
    for threads in (1, 2, 3):
        with specc.load(model.artifact.path, threads=threads) as other:
            for cuts in (0, 9, 40):
                chunks = np.diff([0, *sorted(chooser.sample(range(1, 150), cuts)), 150]).tolist()
                assert np.array_equal(logits_through(other, text, chunks), logits)


def test_a_ragged_batch_whose_sequences_move_between_slots(model):
    texts = [text_of(64, seed) for seed in range(4)]
    alone = [logits_through(model, text, [64]) for text in texts]
    rounds, chooser, starts, slots = rounds_of(model), random.Random(1), [0] * 4, [1, 2, 3, 4]
    while unfinished := [i for i in range(4) if starts[i] < 64]:
        blocks, expected = [], []
        for i in chooser.sample(unfinished, chooser.randint(1, len(unfinished))):
            stop = min(starts[i] + chooser.randint(1, 12), 64)
            scored, moved = chooser.randint(stop == 64, stop - starts[i]), 1 + i + chooser.choice([0, 4])
            pages = [10 + i, 20 + i, 30 + i]
            blocks.append(block(texts[i], starts[i], stop, pages, scored=scored, slots=(slots[i], moved)))
            expected.append(alone[i][stop - scored : stop])
            starts[i], slots[i] = stop, moved
        rounds.run(blocks)
        assert np.array_equal(rounds.memory.live("logits"), np.concatenate(expected))


@pytest.mark.parametrize("kept", range(4))
def test_a_tree_equals_its_branches_and_any_part_of_the_winner_can_be_kept(model, kept):
    """The rejected rows are NaN, or lie between the accepted ones, in the convolution's reach."""
    prompt = text_of(29)
    a, b, c, d = model.generate(prompt, max_tokens=4, draft_tokens=0, logit_bias={BAD: -100}).token_ids
    wrong = (b + 1) % BAD
    drafts, parents = [a, wrong, b, BAD, c, c, BAD, d], [-1, 0, 0, 2, 1, 2, 3, 5]
    paths = {0: [a], 1: [a, wrong], 2: [a, b], 4: [a, wrong, c], 5: [a, b, c], 7: [a, b, c, d]}
    branches = [logits_through(model, prompt + path, [29 + len(path)])[-1] for path in paths.values()]
    text = prompt + [a, b, c, d][: 1 + kept] + text_of(9, 1)
    expected = logits_through(model, text, [len(text)])[-9:]

    rounds = rounds_of(model)
    rounds.run([block(text, 0, 29, PAGES)])
    request = Request(prompt, 50, SamplingParams(logit_bias={BAD: -100}), top_logprobs=0)
    other = block(text, 0, 3, [7], scored=0, slots=(1, 1))
    _, outcome = rounds.run([other, Block(request, PAGES, 29, drafts, len(drafts), parents)])
    assert np.array_equal(rounds.memory.live("logits")[list(paths)], np.stack(branches))
    assert outcome.committed[:3] == [b, c, d]
    rounds.run([block(text, len(text) - 9, len(text), PAGES)])
    assert np.array_equal(rounds.memory.live("logits"), expected)


@pytest.mark.parametrize(("drafts", "tree"), [(3, False), (7, True), (None, True)])
def test_a_long_speculative_answer_does_not_drift(model, drafts, tree):
    request = request_for(text_of(5), 150, drafts, tree)
    finished(model._engine, request)
    if drafts:
        assert len({each.accepted for each in request.verifications}) > 2
    assert_as_plain(model, request)


def test_a_checkpoint_holds_no_rejected_draft_and_a_next_turn_hits_it(model):
    engine, turns = Engine(rounds_of(model), idle_pages=99), []
    for seed in range(4):
        first = finished(engine, request_for(text_of(45, seed), 60, seed=seed))
        later = [first.prompt + first.token_ids + [1, 2], first.prompt[:-3] + text_of(20, 9)]
        turns += [finished(engine, request_for(prompt, 12)) for prompt in later]
    assert [each.cached_tokens for each in turns] == [96, 32] * 4
    assert_as_plain(model, *turns)


def test_any_history_gives_each_request_its_own_output(model, monkeypatch):
    chooser, rounds, requests = random.Random(0), rounds_of(model), []
    monkeypatch.setattr(rounds.memory, "pages", 7)
    monkeypatch.setattr(rounds.memory, "slots", 8)
    engine = Engine(rounds, idle_pages=7)
    for _ in range(500):
        if (event := chooser.random()) < 0.2 and len(engine.waiting) < 3:
            prompt = text_of(80)[: chooser.choice([0, 33, 45, 80])] + text_of(3, chooser.randrange(4))
            drafts, tree = chooser.choice([(0, False), (2, False), (7, True)])
            requests.append(request_for(prompt, chooser.randint(1, 70), drafts, tree, chooser.randrange(3)))
            engine.submit(requests[-1])
        elif event < 0.22 and requests:
            engine.cancel(chooser.choice(requests[-4:]))
        else:
            engine.step()
        engine.check_integrity()
    assert engine.totals.preemptions and engine.totals.cached_tokens
    assert_as_plain(model, *requests)


class FirstTwo:
    """A grammar that allows anything, but lets only two tokens of a round stand."""

    def masks(self, drafts, parents):
        return {}

    def allows(self, path, token):
        return True

    def forced(self, path):
        return None

    def advance(self, tokens):
        return min(len(tokens), 2)


def test_the_host_may_keep_fewer_tokens_than_the_program_accepted(model):
    request = request_for(text_of(5), 60, grammar=FirstTwo())
    assert_as_plain(model, finished(Engine(rounds_of(model)), request))


def test_timing_the_program_disturbs_no_running_sequence(model, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECC_CACHE", str(tmp_path))
    monkeypatch.setattr("specc.runtime.speculation.profiler._SECONDS", 0)
    with specc.load(model.artifact.path) as fresh:
        fresh._engine.submit(request := request_for(text_of(40), 20))
        for _ in range(3):
            fresh._engine.step()
        finished(fresh._engine, replace(request_for(text_of(4), 4), draft_tokens=None))
    assert list(tmp_path.glob("costs/*")) and request.finish_reason
    assert_as_plain(model, request)


def test_cache_gb_counts_the_slots(model):
    plan = model.artifact.plan
    with pytest.raises(specc.SpeccError, match="cache_gb is too small"):
        specc.load(model.artifact.path, cache_gb=3 * plan.slot_bytes / 1e9)
    room = 4 * plan.slot_bytes + 6 * plan.page_bytes
    with specc.load(model.artifact.path, cache_gb=room / 1e9) as small:
        assert len(rounds_of(small).memory.pool) - 4096 - plan.unit_bytes("table") <= room
        prompts, options = [text_of(45, seed) for seed in range(6)], {"max_tokens": 9, "draft_tokens": 2}
        ours, theirs = (each.generate(prompts, logit_bias=FEW_TOKENS, **options) for each in (small, model))
        assert [each.token_ids for each in ours] == [each.token_ids for each in theirs]


@beyond_ci
def test_a_quantized_hybrid_keeps_exact_checkpoints_beside_a_drafter_that_reads_its_states(no_probe):
    source = tiny_instance("qwen3_5_text", hidden_size=48)
    with specc.compile(source, draft=drafter_of("eagle3"), weights="int8", context=160) as model:
        assert {x.dtype for x in model.artifact.plan.state.values() if x.extent == "slots"} == {"float32"}
        first = finished(model._engine, request_for(text_of(45), 60))
        second = finished(model._engine, request_for(first.prompt + first.token_ids + [1, 2], 12))
        assert second.cached_tokens == 96
        assert_as_plain(model, first, second)
