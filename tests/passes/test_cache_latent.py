"""Multi-head latent attention keeps its latent in the KV cache."""

import numpy as np
import pytest
import torch
from decoders import HEADS, WIDTH, Decoder, split_heads
from kit import VOCABULARY, logits_through, tiny, tokens
from torch import nn
from torch.nn import functional

import specc
from specc.compiler.phases.target import rewrite_target
from specc.frontend.capture import capture_model
from specc.ir.errors import CompileError
from specc.ir.graph import outputs, type_of
from specc.ir.program import Program
from specc.ir.types import PAGE_SIZE
from specc.passes.driver import Driver
from specc.passes.model.cache_latent import cache_latent
from specc.passes.observers.number_check import NumberCheck
from specc.passes.round.quantize_caches import quantize_caches

OWN, VALUE = 7, WIDTH // HEADS


class Latent(Decoder):
    """`rest` gives the columns of a key that do not come from the latent."""

    def __init__(self, rank=9, rest=lambda k: k[:, :1, :, :3].expand(-1, HEADS, -1, -1), bias=False):
        super().__init__(layers=1)
        self.down, self.up = nn.Linear(WIDTH, rank), nn.Linear(rank, HEADS * (OWN + VALUE), bias=bias)
        self.rest = rest

    def attend(self, q, k, v):
        own, values = split_heads(self.up(self.down(v.transpose(1, 2).flatten(2)))).split([OWN, VALUE], -1)
        keys = torch.cat([self.rest(k), own], -1)
        return functional.scaled_dot_product_attention(q[..., : keys.shape[-1]], keys, values, is_causal=True)


def cached_columns(module):
    """The driver compares the logits before and after."""
    target = rewrite_target(capture_model(module, "Latent"), 30, "float32")
    graph = Driver(target.driver.weights, [NumberCheck()]).run([cache_latent], target.graph)
    assert type_of(outputs(graph)["result0"]).width == VOCABULARY
    return type_of(outputs(graph)["target.cache0"]).width // PAGE_SIZE


def test_the_cache_holds_the_latent_and_what_the_heads_share():
    assert cached_columns(Latent()) == 9 + 3


@pytest.mark.slow
def test_it_stays_in_floats_and_refuses_integers():
    target = rewrite_target(capture_model(Latent(), "Latent"), 30, "bfloat16")
    program = Program({"main": target.driver.run([cache_latent], target.graph)}, {})
    assert not quantize_caches(program, 16, is_required=False)
    with pytest.raises(CompileError, match="latent KV cache"):
        quantize_caches(program, 8, is_required=True)


@pytest.mark.slow
def test_heads_that_share_nothing_get_a_filler():
    assert cached_columns(Latent(rest=lambda k: k[..., :0])) == 9 + 8


@pytest.mark.parametrize(
    "options",
    [{"rest": lambda k: k[..., :3]}, {"bias": True}, {"rank": 18}],
    ids=["each head has columns of its own", "a bias", "too small a saving"],
)
def test_other_attention_keeps_every_head(options):
    assert cached_columns(Latent(**options)) == HEADS * (3 + OWN + VALUE)


@pytest.mark.slow
def test_latent_attention_keeps_its_bits_in_any_chunk():
    widths = {
        "kv_lora_rank": 16,
        "q_lora_rank": 24,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 12,
    }
    module, text = tiny("DeepseekV3", num_hidden_layers=1, num_key_value_heads=4, **widths), tokens(60)
    with specc.compile(module) as model:
        assert model._engine.rounds.memory.state["target.cache0"].shape[1] == 4 * PAGE_SIZE * (16 + 8)
        found = logits_through(model, text, [1] * 60)
        assert np.array_equal(logits_through(model, text, [7, 53]), found)
    np.testing.assert_allclose(found, module(torch.tensor([text])).logits[0].detach(), atol=1e-4)
