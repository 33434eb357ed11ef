"""A model whose keys and values differ in width."""

import pytest
from decoders import Decoder
from kit import greedy

import specc

pytestmark = pytest.mark.usefixtures("no_probe")


class NarrowKeys(Decoder):
    def attend(self, q, k, v):
        return super().attend(q[..., :6], k[..., :6], v)


def test_it_gives_its_own_tokens_through_trees():
    module, prompt = NarrowKeys(layers=1), [4, 9, 4, 7, 4]
    with specc.compile(module, draft="ngram", context=40, max_draft_tokens=3) as model:
        assert model.generate(prompt, max_tokens=20, draft_tokens=3, tree=True).token_ids == greedy(
            module, prompt, 20
        )


def test_triton_refuses_it(emulator):
    with pytest.raises(specc.SpeccError, match="keys and values of one width; use --backend tvm"):
        specc.compile(NarrowKeys(layers=1), device="cuda", context=8)
