"""Recurrent layers through whole artifacts for Triton. Emulation is slow, so the texts are short."""

import numpy as np
import pytest
from census.instances import tiny_instance
from census.trial import reference_logits
from kit import VOCABULARY, block, logits_through, rounds_of, tokens
from tiers import beyond_ci

import specc
from specc.runtime.engine.blocks import Block
from specc.runtime.engine.request import Request

pytestmark = [pytest.mark.gpu, pytest.mark.slow, beyond_ci]
SMALL = {
    "qwen3_5_text": {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "qwen4_moe_text": {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "hc_count": 2,
        "heads_per_ngram": 1,
    },
    "nemotron_h": {"layers_block_type": ["moe", "full_attention"]},  # a router with groups
    "mamba2": {"num_hidden_layers": 1, "num_heads": 2, "head_dim": 64},
}


@pytest.mark.parametrize("kind", SMALL)
def test_bits_do_not_depend_on_chunks_neighbours_trees_or_slots(gpu, kind):
    source, prompt = tiny_instance(kind, **SMALL[kind]), tokens(6)
    with specc.compile(source, device="cuda", backend="triton", max_draft_tokens=4, context=12) as model:
        rounds = rounds_of(model)
        text = prompt + model.generate(prompt, max_tokens=5, draft_tokens=0).token_ids
        logits, expected = logits_through(model, text, [11], [0]), reference_logits(source, text)
        np.testing.assert_allclose(logits, expected, atol=2e-3 * expected.std())
        assert np.array_equal(logits_through(model, text, [2, 4], [0]), logits[:6])

        tree = [text[6], (text[7] + 1) % VOCABULARY, text[7], text[8], text[8]]
        tree = Block(Request(prompt, 50, top_logprobs=0), [0], 6, tree, 5, [-1, 0, 0, 1, 2], slots=(0, 2))
        _, outcome = rounds.run([block(text, 0, 3, [1], slots=(1, 1)), tree])
        assert np.array_equal(rounds.memory.live("logits")[[0, 1, 2, 3, 5, 7]], logits[[0, 1, 2, 6, 7, 8]])
        assert outcome.committed == text[7:10]
        rounds.run([block(text, 9, 11, [0], slots=(2, 2))])
        assert np.array_equal(rounds.memory.live("logits"), logits[9:])
