"""Targets that the released drafters are made for, against Hugging Face on tiny instances."""

import numpy as np
import pytest
import torch
import transformers
from graphs import Runner
from kit import generated, logits_through, tiny, tokens
from tiers import in_tiers

import specc
from specc.compiler.phases import target as target_phases
from specc.compiler.phases.round import _tapped
from specc.compiler.phases.target import rewrite_target
from specc.frontend.sources.load import load_source

WINDOWS = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
GEMMA4 = WINDOWS | {"global_head_dim": 32, "vocab_size_per_layer_input": 101, "tie_word_embeddings": False}
FAMILIES = {
    "Gemma2": (
        "Gemma2",
        WINDOWS | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9, "tie_word_embeddings": False},
    ),
    "Gemma3": ("Gemma3Text", WINDOWS | {"query_pre_attn_scalar": 9, "tie_word_embeddings": False}),
    "Gemma4 with shared caches": (
        "Gemma4Text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 8, "final_logit_softcapping": 3.0},
    ),
    "Gemma4 with experts": (
        "Gemma4Text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 16},
    ),
    "Qwen3Moe": (
        "Qwen3Moe",
        {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "norm_topk_prob": True},
    ),
    "Mixtral": ("Mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
}


def build(name):
    family, options = FAMILIES[name]
    model = tiny(family, **options)
    for layer in model.model.layers:
        if hasattr(layer, "layer_scalar"):
            layer.layer_scalar.fill_(0.8)
    return model


@pytest.fixture(scope="module", params=in_tiers(FAMILIES, ["Gemma4 with experts"]))
def saved(request, tmp_path_factory):
    build(request.param).save_pretrained(folder := tmp_path_factory.mktemp("family"))
    return request.param, folder


def test_ids_and_logits_match(saved):
    name, folder = saved
    source, text = build(name), tokens(70)
    with specc.compile(folder) as model:
        expected = source(torch.tensor([text])).logits[0].detach()
        np.testing.assert_allclose(logits_through(model, text, [33, 1, 36]), expected, atol=5e-4)
        assert model.generate(text[:9], max_tokens=30).token_ids == generated(source, text[:9], 30)
        assert len([key for key in model._engine.rounds.memory.state if key.startswith("target")]) == 2


def test_taps_are_the_inputs_of_its_layers(saved):
    name, folder = saved
    source, loaded, text, seen = build(name), load_source(folder), tokens(6), []
    readers = [*source.model.layers, source.model.norm]
    target = rewrite_target(target_phases.capture_model(loaded.model, loaded.name), 30, "float32")
    assert target.layers == len(source.model.layers)
    for reader in readers:
        reader.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0][0].detach().clone()))
    source(torch.tensor([text]))
    run = Runner(_tapped(target.graph, tuple(range(len(readers)))))
    found = run(tokens=np.c_[text], rows=[[0, i, i, i - 1] for i in range(6)], page_table=[[0]])
    for i, state in enumerate(seen):
        np.testing.assert_allclose(found[f"tap{i}"], state, atol=2e-4)


@pytest.mark.parametrize("family", in_tiers(["Gemma3", "Gemma4"], ["Gemma3"]))
def test_the_text_model_is_taken_from_a_multimodal_checkpoint(family, tmp_path):
    text = build("Gemma3" if family == "Gemma3" else "Gemma4 with experts").config
    text.pad_token_id = 0
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= (
        {"image_size": 28, "patch_size": 14}
        if family == "Gemma3"
        else {"num_key_value_heads": 2, "head_dim": 8}
    )
    config = getattr(transformers, f"{family}Config")(
        text_config=text, vision_config=vision, tie_word_embeddings=False
    )
    source = transformers.AutoModelForCausalLM.from_config(config).eval()
    source.save_pretrained(tmp_path)
    with specc.compile(tmp_path, backend="torch") as model:
        expected = source(torch.tensor([tokens(20)])).logits[0].detach()
        np.testing.assert_allclose(logits_through(model, tokens(20), [20]), expected, atol=5e-4)


@pytest.mark.slow
def test_experts_keep_their_bits_in_any_batch():
    source, text = build("Qwen3Moe").bfloat16(), tokens(100)
    implementation = source.config._experts_implementation
    with specc.compile(source) as model:
        assert source.config._experts_implementation == implementation
        one_by_one = logits_through(model, text, [1] * 100)
        for threads, chunks in ((1, [100]), (3, [7, 2, 60, 31])):
            with specc.load(model.artifact.path, threads=threads) as other:
                assert np.array_equal(logits_through(other, text, chunks), one_by_one)
