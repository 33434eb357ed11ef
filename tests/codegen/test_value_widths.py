"""Attention whose keys and values differ in width."""

import numpy as np
import pytest
from back_ends import OWN_ISA, on
from case_kit import assert_as_defined
from decoders import Decoder
from graphs import Builder
from kit import greedy
from model_cases import attending
from round_cases import moving

import specc
from specc.ir.attention import KvHeads

pytestmark = pytest.mark.usefixtures("no_probe")


class NarrowKeys(Decoder):
    def attend(self, q, k, v):
        return super().attend(q[..., :6], k[..., :6], v)


@pytest.mark.parametrize(
    ("heads", "kind"),
    [
        on(kind, heads, slow=kind != "torch")
        for kind, heads in ((OWN_ISA, KvHeads(2, 10, 70)), ("tvm", KvHeads(2, 24, 10)))
    ],
    indirect=["kind"],
)
def test_the_kernels_match_the_definitions(heads, kind):
    generator = np.random.default_rng(0)
    assert_as_defined(attending(Builder(), generator, heads, 2, "float32"), kind)
    assert_as_defined(moving(Builder(), generator, heads), kind)


def test_a_model_gives_its_own_tokens_through_trees():
    module, prompt = NarrowKeys(layers=1), [4, 9, 4, 7, 4]
    with specc.compile(module, draft="ngram", context=40, max_draft_tokens=3) as model:
        assert model.generate(prompt, max_tokens=20, draft_tokens=3, tree=True).token_ids == greedy(
            module, prompt, 20
        )


def test_triton_refuses_it(emulator):
    with pytest.raises(specc.SpeccError, match="keys and values of one width; use --backend tvm"):
        specc.compile(NarrowKeys(layers=1), device="cuda", context=8)
