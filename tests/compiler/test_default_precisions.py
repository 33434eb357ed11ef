"""The drafter's precision when none is asked for."""

import pytest
from kit import tiny

import specc


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param({"weights": "int8"}, "int8", marks=pytest.mark.slow),
        ({"weights": "int4"}, "int4"),
        ({"backend": "torch"}, "f32"),
    ],
)
@pytest.mark.slow
def test_a_language_model_drafts_in_4_bits_only_for_a_4_bit_target(
    target, options, expected, monkeypatch, no_probe
):
    monkeypatch.setattr("specc.compiler.defaults._LEAST_QUANTIZED_DRAFTER", 0)
    drafter = tiny(num_hidden_layers=1)
    with specc.compile(target, draft=drafter, max_draft_tokens=1, **options) as model:
        assert model.artifact.manifest["options"]["draft_weights"] == expected
        plain, drafted = (model.generate([5, 6], max_tokens=8, draft_tokens=n) for n in (0, 1))
        assert drafted.token_ids == plain.token_ids
