"""What cannot be served is refused in one line that names it."""

import re
from unittest.mock import Mock

import pytest
import torch
from decoders import WIDTH, Decoder, export
from torch import nn
from torch.nn import functional

import specc
from specc.codegen.tvm import formulas
from specc.frontend.exporting import REEXPORT
from specc.frontend.incremental import elementwise
from specc.ir import ops


class Bidirectional(Decoder):
    def attend(self, q, k, v):
        return functional.scaled_dot_product_attention(q, k, v)


class Strided(Decoder):
    def attend(self, q, k, v):
        distance = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
        return functional.scaled_dot_product_attention(q, k, v, (distance >= 0) & (distance % 50 != 49))


class CurvedBias(Decoder):
    def attend(self, q, k, v):
        distance = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
        return functional.scaled_dot_product_attention(
            q, k, v, torch.where(distance >= 0, -0.1 * distance.abs().sqrt(), -1e9)
        )


class Recurrent(Decoder):
    def __init__(self, layers):
        super().__init__(layers)
        self.memory = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def embed(self, ids):
        return self.memory(self.embedding(ids))[0]


def changing_the_embeddings(change):
    class Changed(Decoder):
        def embed(self, ids):
            return change(self.embedding(ids))

    return Changed


class FirstOnly(Decoder):
    def forward(self, ids):
        return super().forward(ids)[:, :1]


def refusal(model, **options):
    with pytest.raises(specc.SpeccError) as caught:
        specc.compile(model, **options)
    message = str(caught.value)
    assert "\n" not in message and len(message) < 400
    return message


@pytest.mark.parametrize(
    ("decoder", "cause"),
    [
        (Bidirectional, "is not causal"),
        (Strided, "neither causal nor a sliding window"),
        (CurvedBias, "not linear in the distance"),
        (Recurrent, r"recurrent \(GRU\)"),
        (FirstOnly, "takes only some positions"),
        (changing_the_embeddings(lambda x: x + x[:, -1:]), "add mixes positions"),
        (changing_the_embeddings(lambda x: x.cumsum(1)), "cumsum mixes positions"),
        (changing_the_embeddings(lambda x: x - x.mean(1, keepdim=True)), "mean mixes positions"),
        (changing_the_embeddings(lambda x: x + x.roll(1, 1)), "mixes positions"),
        (changing_the_embeddings(lambda x: x / x.shape[1]), "changes with the length"),
        (changing_the_embeddings(torch.lgamma), "lgamma has no lowering"),
        (
            changing_the_embeddings(lambda x: x if x.sum() > 0 else -x),
            "in <lambda> branches on a tensor's values",
        ),
        (changing_the_embeddings(lambda x: x.cumsum(2)), "cumsum has no lowering"),
        (changing_the_embeddings(lambda x: x.sort(1).values), "sort mixes positions"),
    ],
)
def test_a_model_that_cannot_be_served_is_named(decoder, cause):
    assert re.search(cause, refusal(decoder(layers=1)))


def test_the_line_given_for_a_fixed_length_archive_mends_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Decoder(layers=1)
    message = refusal(export(model, tmp_path / "model.pt", length=None))
    assert "fixed length of 8" in message and message.endswith(REEXPORT)
    exec(REEXPORT, {"torch": torch, "model": model})
    assert len(specc.compile("model.pt", backend="torch").generate([1], max_tokens=3).token_ids) == 3


def test_a_wrong_rewrite_is_caught_and_the_last_artifact_kept(tmp_path, monkeypatch):
    before = specc.compile(Decoder(layers=1), output=tmp_path / "out", backend="torch").generate(
        [1], max_tokens=5
    )
    monkeypatch.setitem(elementwise.RULES, "gelu", elementwise.RULES["relu"])
    assert "differ from those of Decoder" in refusal(
        Decoder(layers=1), output=tmp_path / "out", weights="bf16"
    )
    assert specc.load(tmp_path / "out").generate([1], max_tokens=5).token_ids == before.token_ids


@pytest.mark.slow
def test_a_wrong_kernel_is_caught(monkeypatch, tmp_path):
    monkeypatch.setitem(formulas._FUNCTIONS, "erf", formulas._FUNCTIONS["tanh"])
    # Past the cache, which would hide the fault or hand it on to later tests.
    monkeypatch.setenv("SPECC_CACHE", str(tmp_path))
    assert "fault in specc's kernels" in refusal(Decoder(layers=1))


def test_weights_too_large_for_f16_are_refused():
    model = Decoder(layers=1)
    model.head.weight.data[3, 3] = 1e6
    assert "too large for f16" in refusal(model, weights="f16", backend="torch")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "tpu"}, "device 'tpu' is not supported; choose cpu"),
        ({"weights": "int3"}, "choose f32 or bf16 or f16"),
        ({"fusion": "all"}, "choose fused or separate"),
        ({"isa": "sse"}, "isa 'sse'"),
        ({"max_draft_tokens": 64}, "from 1 to 63"),
        ({"context": 0}, "context must be"),
        ({"end_ids": [5000]}, "an EOS id must be"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    assert cause in refusal(Decoder(layers=1), **options)


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-cc", "was not found"), ("false", "false failed")])
def test_a_missing_or_broken_c_compiler_is_named(compiler, cause, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    assert cause in refusal(Decoder(layers=1))


def test_a_scan_is_named_before_a_lack_of_positions():
    model = changing_the_embeddings(lambda x: x.cumsum(1))(layers=1)
    assert "cumsum mixes positions" in refusal(model, context=10_000)


def test_an_unforeseen_exception_names_the_op(monkeypatch):
    monkeypatch.setitem(elementwise.RULES, "gelu", Mock(side_effect=StopIteration))
    assert re.match(
        r"rewriting the op gelu.* of Decoder failed \(StopIteration\)", refusal(Decoder(layers=1))
    )


def test_an_unforeseen_exception_names_the_phase_unless_it_is_the_caller_s(monkeypatch):
    monkeypatch.setattr("specc.compiler.phases.target.capture_model", Mock(side_effect=KeyError("x")))
    assert refusal(Decoder(layers=1)).startswith("capturing the target failed (KeyError: 'x')")
    with pytest.raises(LookupError, match="cancelled"):
        specc.compile(Decoder(layers=1), progress=Mock(side_effect=[None, None, LookupError("cancelled")]))


def test_a_round_that_differs_from_plain_decoding_is_caught(monkeypatch):
    monkeypatch.setattr(ops.move_entries, "definition", lambda cache, *_: cache)
    assert "speculation changes the output" in refusal(Decoder(layers=1), backend="torch", weights="f32")
