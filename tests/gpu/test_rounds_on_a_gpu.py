"""Whole artifacts for CUDA, against the reference back end. Emulation is slow, so the texts are short."""

import numpy as np
import pytest
from decoders import Decoder
from kit import VOCABULARY, block, drafted, logits_through, mask, rounds_of, tiny, tokens
from overlap_kit import Alternating
from random_drafters import RELEASED, drafter_of, small_target
from tiers import beyond_ci, in_tiers

import specc
from specc.runtime.engine.request import Request, SamplingParams
from specc.runtime.engine.rounds import Block

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:only .* of first drafts"),
]

SEEDED = {"temperature": 0.8, "seed": 3, "top_k": 30, "frequency_penalty": 0.5}
AGGRESSIVE = "peagle", "dspark", "small model"  # drafters that are tried with all of Triton's fusions


@pytest.mark.parametrize(
    ("gpu_backend", "kind"),
    in_tiers(
        [
            ("triton", "peagle"),
            *(("triton", each) for each in ("ngram", "small model", *RELEASED) if each != "peagle"),
            ("tvm", "small model"),
            ("tvm", "dspark"),
        ],
        slow=[("triton", "small model"), ("triton", "dspark"), ("triton", "dflash2"), ("tvm", "small model")],
    ),
    indirect=["gpu_backend"],
)
def test_each_drafter_gives_the_reference_s_ids_and_drafts(gpu_backend, kind, monkeypatch):
    monkeypatch.setattr("specc.runtime.engine.overlapped.LEAST_CARRIED", 2)
    options = {"draft": drafter_of(kind), "max_draft_tokens": 2, "context": 14}
    prompts, count = [[4, 9, 4, 9, 4], [7]], 7 if kind == "small model" else 3
    tuning = "aggressive" if gpu_backend == "triton" and kind in AGGRESSIVE else None
    with specc.compile(small_target(), device="cuda", backend=gpu_backend, tuning=tuning, **options) as model:
        reference = specc.compile(small_target(), backend="torch", **options)
        for sampling in ({}, SEEDED | {"tree": True}):
            ours, theirs = (
                each.generate(prompts, max_tokens=count, draft_tokens=2, **sampling)
                for each in (model, reference)
            )
            assert [(x.token_ids, drafted(x)) for x in ours] == [(x.token_ids, drafted(x)) for x in theirs]
        if kind == "dspark":
            ours, theirs = (np.concatenate(each.score(prompts[::-1])) for each in (model, reference))
            np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu_backend", "weights"),
    [("triton", "bf16"), pytest.param("triton", "f32", marks=beyond_ci), ("tvm", "f32")],
    indirect=["gpu_backend"],
)
def test_bits_do_not_depend_on_chunks_neighbours_or_trees(gpu_backend, weights):
    source = tiny(
        "Qwen3Moe", num_hidden_layers=1, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=20
    )
    with specc.compile(
        source, device="cuda", backend=gpu_backend, weights=weights, max_draft_tokens=4
    ) as model:
        rounds, prompt = rounds_of(model), tokens(62)
        text = prompt + model.generate(prompt, max_tokens=5, draft_tokens=0).token_ids
        logits = logits_through(model, text, [67])
        assert logits[61:66].argmax(1).tolist() == text[62:]
        pages = [7, 5, 6]
        rounds.run([block(text, 0, 61, pages, scored=0)])
        rounds.run([block(text, 61, 62, pages)])
        assert np.array_equal(rounds.memory.live("logits"), logits[61:62])

        wrong = (text[63] + 1) % VOCABULARY
        request = Request(prompt, 50, top_logprobs=0)
        tree = Block(request, pages, 62, [text[62], wrong, text[63], wrong, text[64]], 5, [-1, 0, 0, 1, 2])
        _, outcome = rounds.run([block(text, 0, 3, [9]), tree])
        assert np.array_equal(rounds.memory.live("logits")[[0, 1, 2, 3, 5, 7]], logits[[0, 1, 2, 62, 63, 64]])
        assert outcome.committed == text[63:66]
        rounds.run([block(text, 65, 67, pages)])
        assert np.array_equal(rounds.memory.live("logits"), logits[65:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu_backend", "fusion"),
    [("triton", "fused"), ("triton", "separate"), ("tvm", "fused")],
    indirect=["gpu_backend"],
)
def test_masks_bias_and_logprobs_beside_a_greedy_row(gpu_backend, fusion):
    options = {"max_draft_tokens": 2, "context": 20, "fusion": fusion}
    with specc.compile(Decoder(layers=1), device="cuda", backend=gpu_backend, **options) as model:
        reference, text = specc.compile(Decoder(layers=1), backend="torch", **options), tokens(3)
        even = np.arange(VOCABULARY) % 2 == 0
        for changes in (
            {"masks": {0: mask(even)}},
            {"masks": {0: mask(~even)}},
            {"request": Request(text, 9, SamplingParams(logit_bias={17: 9.0}))},
            {"request": Request(text, 9, top_logprobs=3)},
        ):
            greedy = {"request": Request(text, 9), "scored": 1, "draft_steps": 2}
            blocks = [block(text, 0, 2, [1], **greedy), block(text, 0, 3, [0], **greedy | changes)]
            for ours, theirs in zip(
                *(rounds_of(each).run(blocks) for each in (model, reference)), strict=True
            ):
                assert (ours.committed, ours.drafts.tokens) == (theirs.committed, theirs.drafts.tokens)
                for our, their in zip(ours.logprobs, theirs.logprobs, strict=True):
                    np.testing.assert_allclose(our.top, their.top, atol=1e-4)
        ours, theirs = (Request(text, 3, draft_tokens=1, grammar=Alternating()) for _ in range(2))
        for each, request in (model, ours), (reference, theirs):  # the first gets its masks in mid-round
            each._engine.submit(request)
            while each._engine.step():
                pass
        assert ours.token_ids == theirs.token_ids and ours.finish_reason


@pytest.mark.slow
def test_looped_rounds_give_the_reference_s_ids_and_drafts(gpu_backend):
    options = {"draft": drafter_of("small model"), "max_draft_tokens": 2, "context": 14}
    with specc.compile(
        small_target(), device="cuda", backend=gpu_backend, fusion="looped", **options
    ) as model:
        reference, prompts = specc.compile(small_target(), backend="torch", **options), [[4] * 9, [7]]
        ours, theirs = (each.generate(prompts, max_tokens=8, draft_tokens=2) for each in (model, reference))
        assert [(x.token_ids, drafted(x)) for x in ours] == [(x.token_ids, drafted(x)) for x in theirs]
