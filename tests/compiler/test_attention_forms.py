"""Each form of attention against the untouched model, past its window or chunk."""

import math

import numpy as np
import pytest
import torch
from census.instances import tiny_instance
from decoders import HEADS, Decoder
from kit import block, greedy, logits_through, rounds_of, tiny, tokens
from tiers import beyond_ci, in_tiers

import specc

pytestmark = pytest.mark.usefixtures("no_probe")
TEXT = tokens(70)
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.1] * 6, "long_factor": [3.0] * 6}
FAMILIES = {
    "GptOss": {"sliding_window": 11, "num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 12},
    "GraniteSWA": {"sliding_window": 11},  # its sinks are a sigmoid of a logsumexp
    "Llama4Text": {"attention_chunk_size": 41, "no_rope_layers": [1, 0], "floor_scale": 16, "head_dim": 12}
    | {"moe_layers": [], "intermediate_size_mlp": 72},
    "Bloom": {"hidden_size": 48, "num_attention_heads": 6},
    "Mpt": {"max_seq_len": 8192},  # so far away, a bias is as low as a mask
    "OpenAIGPT": {},  # it multiplies by its mask before it adds it
    "XGLM": {"ffn_dim": 72, "init_std": 0.2},  # it clamps its masked scores
    "Falcon": {"alibi": True, "multi_query": True},
}
IN_CI = ("GptOss", "GraniteSWA", "Llama4Text", "Mpt")


def assert_same_logits(model, source, text=TEXT):
    with torch.no_grad():
        expected = source(torch.tensor([text]))
    found = logits_through(model, text, [33, 1, len(text) - 34])
    np.testing.assert_allclose(found, getattr(expected, "logits", expected)[0], atol=2e-4)


def distances(length):
    return torch.arange(length)[:, None] - torch.arange(length)


class Everything(Decoder):
    """Chunks, ALiBi before the scale, a bias and a first score from the token, and narrow keys."""

    def attend(self, q, k, v):
        distance, slopes = distances(q.shape[2]), torch.linspace(0.05, 0.5, HEADS)[:, None, None]
        scores = (q[..., :6] @ k[..., :6].mT - slopes * distance) * 0.4
        bias = v.gather(-1, distance.clamp(0, 9).expand_as(scores)).masked_fill(distance > 4, 0)
        scores = scores + bias * 0.7
        is_seen = (distance >= 0) & (distance <= torch.arange(q.shape[2])[:, None] % 37)
        return torch.cat([q[..., -1:], scores.masked_fill(~is_seen, -math.inf)], -1).softmax(-1)[..., 1:] @ v


class ShiftedBeforeItsSinks(Decoder):
    """Without the sinks, the softmax would cancel the difference between this bias and ALiBi."""

    def attend(self, q, k, v):
        scores = (q @ k.mT + 0.1 * torch.arange(q.shape[2])).masked_fill(distances(q.shape[2]) < 0, -math.inf)
        return torch.cat([scores, q[..., :1]], -1).softmax(-1)[..., :-1] @ v


class Decaying(Decoder):
    def attend(self, q, k, v):
        distance = distances(q.shape[2])
        return (q @ k.mT * 0.9 ** distance.abs()).masked_fill(distance < 0, -math.inf).softmax(-1) @ v


class BiasByPosition(Decoder):
    def attend(self, q, k, v):
        length = q.shape[2]
        bias = v.gather(-1, (torch.arange(length) % 5).expand(1, HEADS, length, length))
        return (q @ k.mT + bias).masked_fill(distances(length) < 0, -math.inf).softmax(-1) @ v


class SinksOfOtherHeads(Decoder):
    def attend(self, q, k, v):
        scores = (q @ k.mT).masked_fill(distances(q.shape[2]) < 0, -math.inf)
        return (scores.softmax(-1) @ v) * (scores.logsumexp(-1, keepdim=True) - 1.0).sigmoid().flip(1)


@pytest.mark.parametrize(
    "family",
    [*in_tiers(IN_CI, ["GptOss"]), *(pytest.param(x, marks=beyond_ci) for x in FAMILIES if x not in IN_CI)],
)
def test_a_family_gives_hugging_face_s_logits(family):
    source = tiny(family, **FAMILIES[family])
    with specc.compile(source, backend="torch") as model:
        assert_same_logits(model, source)


@beyond_ci
def test_a_bias_by_distance_may_be_merged_into_a_mask():
    source = tiny_instance("inkling_text")
    with specc.compile(source, backend="torch") as model:
        assert_same_logits(model, source)


def assert_a_tree_keeps_the_bits_of_its_chains(model, start):
    """The second branch lies in other slots than its positions."""
    rounds, pages, other = rounds_of(model), (0, 1, 2), [*TEXT[: start + 1], 5, 6, 7]
    first, second = (logits_through(model, text[: start + 4], [start + 4]) for text in (TEXT, other))
    tree = [*TEXT[: start + 4], 5, 6, 7]
    rounds.run([block(tree, start, start + 7, pages, parents=[-1, 0, 1, 2, 0, 4, 5])])
    assert np.array_equal(rounds.memory.live("logits"), [*first[start:], *second[start + 1 :]])


@pytest.mark.slow
def test_all_forms_at_once_keep_their_bits_in_any_chunk_or_tree():
    source = Everything(layers=1)
    with specc.compile(source, draft="ngram", max_draft_tokens=7) as model:
        assert_same_logits(model, source)
        assert np.array_equal(logits_through(model, TEXT, [1] * 70), logits_through(model, TEXT, [70]))
        assert_a_tree_keeps_the_bits_of_its_chains(model, 34)
        prompt = [4, 9, 4, 7, 4]
        found = model.generate(prompt, max_tokens=40, draft_tokens=3, tree=True)
        assert found.token_ids == greedy(source, prompt, 40)


@pytest.mark.parametrize(
    ("decoder", "cause"),
    [
        (ShiftedBeforeItsSinks, "cat has no lowering at that point"),
        (SinksOfOtherHeads, "other than their result"),
        (Decaying, "weighs its scores by their positions"),
        (BiasByPosition, "more than the distance"),
    ],
)
@pytest.mark.slow
def test_what_only_resembles_one_of_them_is_refused(decoder, cause):
    with pytest.raises(specc.SpeccError, match=cause):
        specc.compile(decoder(layers=1), backend="torch")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param(
            "Phi3",
            {"rope_parameters": LONGROPE, "original_max_position_embeddings": 50},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "Llama",
            {
                "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0},
                "max_position_embeddings": 50,
            },
            marks=beyond_ci,
        ),
    ],
)
def test_rope_that_changes_with_the_length_is_fixed_by_the_context(family, options):
    source = tiny(family, num_hidden_layers=1, **options)
    with specc.compile(source, backend="torch", context=70) as model:
        assert_same_logits(model, source)
    with specc.compile(source, backend="torch") as model:
        assert model.artifact.manifest["options"]["context"] == 50
        assert_same_logits(model, source, TEXT[:49])
    assert "forward" not in vars(source.model.rotary_emb)
