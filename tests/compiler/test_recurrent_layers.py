"""Convolutions over positions and transformers' scans are captured rightly, or refused by name."""

import numpy as np
import pytest
import torch
from census.instances import tiny_instance
from census.trial import difference
from decoders import WIDTH, Decoder
from kit import logits_through, tiny, tokens
from tiers import beyond_ci
from torch import nn
from transformers.models.qwen3_5 import modeling_qwen3_5

import specc
from specc.drafters.ngram import Ngram

SCAN = "torch_chunk_gated_delta_rule"
RARER = ("qwen3_next", "lfm2", "granitemoehybrid", "falcon_h1", "bamba", "zamba2", "olmo_hybrid")
RARER += ("mamba2", "jamba", "falcon_mamba", "zamba")


def convolving(**options):
    class Convolving(Decoder):
        def __init__(self):
            super().__init__(layers=0)
            self.conv = nn.Conv1d(WIDTH, WIDTH, 3, **{"groups": WIDTH} | options)

        def embed(self, ids):
            x = self.embedding(ids)
            return x + self.conv(x.mT).tanh()[..., : ids.shape[1]].mT

    return Convolving()


def one_layer():
    return tiny_instance("qwen3_5_text", num_hidden_layers=1, layer_types=["linear_attention"])


@pytest.mark.parametrize(
    "kind",
    [
        "mamba",  # which has no attention
        pytest.param("kimi_linear", marks=pytest.mark.slow),
        *(pytest.param(each, marks=beyond_ci) for each in RARER),
    ],
)
def test_logits_and_tokens_are_those_of_transformers(kind):
    assert difference(tiny_instance(kind), backend="torch") is None


def test_a_model_s_own_dilated_convolution():
    source, text = convolving(padding=6, dilation=3), tokens(40)
    with specc.compile(source, backend="torch", fusion="separate", check_passes=True) as model:
        found = logits_through(model, text, [2, 1, 5, 4, 28], pages=(0, 1))
    np.testing.assert_allclose(found, source(torch.tensor([text]))[0].detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"), [({"padding": 1}, "mixes positions"), ({"padding": 2, "groups": 2}, "depthwise")]
)
def test_other_convolutions_are_refused(options, cause):
    with pytest.raises(specc.SpeccError, match=f"convolution in conv .*{cause}"):
        specc.compile(convolving(**options), backend="torch")


@pytest.mark.slow
def test_a_function_that_differs_only_past_its_second_chunk_is_refused_and_restored(monkeypatch):
    original = getattr(modeling_qwen3_5, SCAN)

    def forgetful(query, key, value, g, **options):
        forgotten = torch.arange(g.shape[1])[:, None] == 128
        return original(query, key, value, g=g.masked_fill(forgotten, -1.0), **options)

    monkeypatch.setattr(modeling_qwen3_5, SCAN, forgetful)
    with pytest.raises(specc.SpeccError, match=f"{SCAN} is not the recurrence"):
        specc.compile(one_layer(), backend="torch")
    assert getattr(modeling_qwen3_5, SCAN) is forgetful


def test_a_loop_over_chunks_that_is_not_in_the_table_is_refused():
    class Remembering(Decoder):
        """Its first chunk mixes no positions, and that is all that a trace sees."""

        def embed(self, ids):
            x, length = self.embedding(ids), ids.shape[1]
            for chunk in range(1, (length + (48 - length % 48) % 48) // 48):
                x[:, 48 * chunk :] += x[:, 48 * chunk - 1, None]
            return x

    with pytest.raises(specc.SpeccError, match="has only 48 positions"):
        specc.compile(Remembering(layers=0), backend="torch", context=64)


@pytest.mark.slow
def test_a_hybrid_is_refused_as_a_drafter():
    with pytest.raises(specc.SpeccError, match="cannot draft, since it has recurrent layers"):
        specc.compile(tiny(num_hidden_layers=1), draft=one_layer(), backend="torch")


@pytest.mark.parametrize(
    "options", [{"fusion": "looped"}, pytest.param({"emit": "onnx"}, marks=pytest.mark.slow)], ids=str
)
def test_what_lacks_the_ops_names_them(options, tmp_path):
    with pytest.raises(specc.SpeccError, match=r"no support for recurrent layers \(convolve"):
        specc.compile(convolving(padding=2), output=tmp_path / "out", backend="torch", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["nemotron_h", *(pytest.param(x, marks=beyond_ci) for x in ("qwen3_5_text", "falcon_h1", "lfm2"))]
)
def test_taps_count_every_layer(kind):
    """Some join positions twice, some three times, and Nemotron's MLPs never."""
    source, text, reader = tiny_instance(kind), tokens(9), Ngram()
    reader.taps = tuple(range(source.config.num_hidden_layers))
    expected = source(torch.tensor([text]), output_hidden_states=True, use_cache=False).hidden_states
    with specc.compile(source, draft=reader, backend="torch", fusion="separate", context=160) as model:
        logits_through(model, text, [9])
        assert model.artifact.metadata.target.layers == len(reader.taps)
        for tap in reader.taps:
            found = model._engine.rounds.memory.live(f"tap{tap}")
            np.testing.assert_allclose(found, expected[tap][0].detach(), atol=1e-3)
