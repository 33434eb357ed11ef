"""Fields of drafters' configs that change the arithmetic, and formats that have no fixture of their own."""

import json

import pytest
import torch
import transformers
from drafter_kit import changed_copy, expected_of, observed
from kit import FIXTURES, needs_fixtures
from safetensors.torch import load_file
from test_fixtures import follow_upstream
from tokenizers import Tokenizer, models
from torch.nn import functional
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextModel

import specc
from specc.drafters.formats.config import Config
from specc.drafters.formats.recognise import reader_for, skeleton
from specc.drafters.formats.speculators_writer import can_express
from specc.drafters.layers import Sight
from specc.drafters.reading import read_released
from specc.frontend.sources.source import Source, TextAssets

MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
NESTED_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "default", "rope_theta": 1e6},
}


def config_of(name):
    return json.loads((FIXTURES / name / "config.json").read_text())


def outline(values, stored=()):
    config = Config("drafter", values)
    return skeleton(reader_for(config), config, stored)


@needs_fixtures
@pytest.mark.parametrize(
    ("outer", "inner", "sights"),
    [
        ({}, {"causal": True}, [Sight(0, True)] * 2),
        (MIXED, {"causal": False}, [Sight(9, False), Sight(0, False)]),
        ({"is_causal": True}, {"causal": False}, [Sight(0, True)] * 2),
        (MIXED, {"swa_window_size": 5}, [Sight(5, True), Sight(0, False)]),
        ({}, {"use_swa": True, "swa_window_size": 5}, [Sight(5, False)] * 2),
    ],
)
def test_causality_and_windows(read, outer, inner, sights):
    assert read("dflash_zlab", config=outer | {"dflash_config": inner}).block.sights == sights


@needs_fixtures
@pytest.mark.parametrize(
    ("name", "config", "layout"),
    [
        ("dflash_zlab", {"sample_from_anchor": True}, "next-token"),
        ("dflash_zlab", {"dflash_config": {"sample_from_anchor": True}}, "next-token"),
        ("dspark_deepspec", {"sample_from_anchor": False}, "fill-in"),
    ],
)
def test_sample_from_anchor_holds_in_every_format(read, name, config, layout):
    assert read(name, config=config).slot_layout == layout


@needs_fixtures
def test_rope_may_be_given_for_each_type_of_layer(read):
    def thetas(drafter):
        frequencies = (layer.self_attn.sizes.frequencies for layer in drafter.layers)
        return [float(each[len(each) // 2]) ** -2 for each in frequencies]

    nested = {"rope_parameters": NESTED_ROPE}
    assert thetas(read("dflash_zlab", config=MIXED | nested)) == pytest.approx([100, 1e6])
    assert thetas(read("dflash_zlab", config=nested)) == pytest.approx([1e6, 1e6])
    speculators = read("dflash_speculators_window", config={"transformer_layer_config": nested})
    assert thetas(speculators) == pytest.approx([100] * len(speculators.layers))


@needs_fixtures
@pytest.mark.slow
def test_interleaved_rope_a_value_scale_and_a_mask_embedding(tmp_path, no_probe):
    """The weights are changed so that only with all three are they the fixture's drafter again."""
    name = "dflash_zlab"
    (expected, target), config, tensors = expected_of(name), config_of(name), {}
    for key, tensor in load_file(FIXTURES / name / "model.safetensors").items():
        if any(part in key for part in ("q_proj", "k_proj", "q_norm", "k_norm")):
            tensors[key] = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        elif "v_proj" in key:
            tensors[key] = tensor * 4
    changes = {"is_neox_style": False, "dflash_config": {"attention_value_scale": 0.25, "mask_token_id": 0}}
    folder = changed_copy(name, tmp_path / "drafter", changes, tensors)
    table = load_file(target / "model.safetensors")["model.embed_tokens.weight"]
    folder.chmod(0o700)
    torch.save(
        {"embedding": table[config["dflash_config"]["mask_token_id"]].clone()}, folder / "mask_embedding.pt"
    )
    assert not can_express(read_released(folder))
    with observed(target, folder, tmp_path / "out", backend="torch") as model:
        follow_upstream(model, expected)


@needs_fixtures
def test_specforge_s_dspark_is_deepspec_s_under_other_keys(read):
    config = config_of("dspark_deepspec")
    moved = ["markov_rank", "mask_token_id", "target_layer_ids", "confidence_head_with_markov"]
    inner = {key: config[key] for key in moved} | {"projector_type": "dspark", "confidence_head_alpha": 1.0}
    changes = dict.fromkeys([*moved, "enable_confidence_head"]) | {"architectures": ["DSparkDraftModel"]}
    ours, theirs = read("dspark_deepspec", config=changes | {"dflash_config": inner}), read("dspark_deepspec")
    assert (ours.kind, ours.block, ours.heads) == ("dspark", theirs.block, theirs.heads)


@needs_fixtures
def test_specforge_s_peagle_finds_its_mask_token_as_its_trainer_does(read):
    def mask_token(words, special, **config):
        changes = {"architectures": ["PEagleDraftModel"], "ptd_token_id": None} | config
        drafter = read("peagle_amazon", config=changes)
        vocabulary = models.WordLevel({str(each): each for each in range(words)}, unk_token="0")
        text = TextAssets(Tokenizer(vocabulary).to_str(), None, special, None) if words else None
        drafter.fit_target(Source("target", torch.nn.Identity(), None, (), text))
        assert drafter.sizes.rope_settings["rope_parameters"]["rope_type"] == "default"
        return drafter.mask_token

    assert mask_token(300, {"mask_token": "7"}, mask_token_id=3) == 3
    assert mask_token(300, {"mask_token": "7", "pad_token": "8"}) == 7
    assert mask_token(300, {"pad_token": "8"}) == 300
    assert mask_token(384, {"pad_token": "8", "eos_token": "9"}) == 8
    with pytest.raises(specc.SpeccError, match="add mask_token_id"):
        mask_token(0, {})


@pytest.mark.parametrize(("kind", "is_shared"), [("DSpark", True), ("Eagle3", False)])
@torch.no_grad()
def test_deepspec_s_gemma_layers_are_gemma_s_global_ones(kind, is_shared):
    sizes = {"vocab_size": 11, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
    sizes |= {"head_dim": 8, "global_head_dim": 16, "attention_k_eq_v": is_shared}
    sizes |= {"layer_types": ["full_attention"] * 2, "hidden_size_per_layer_input": 0}
    torch.manual_seed(0)
    gemma = Gemma4TextModel(transformers.Gemma4TextConfig(**sizes))
    for tensor in gemma.state_dict().values():
        tensor.normal_(float(tensor.ndim == 1), 0.3)
    own = {"architectures": [f"Gemma4{kind}Model"], "target_layer_ids": [0], "final_logit_softcapping": 3.0}
    own |= {"block_size": 3, "mask_token_id": 4, "markov_rank": 2}
    drafter = outline(gemma.config.to_dict() | sizes | own)
    options = drafter.block if kind == "DSpark" else drafter.options
    assert (options.embedding_scale, options.softcap) == (4, 3)

    def attend(*arguments):
        by_head = (each.transpose(1, 2) for each in arguments[:3])
        mixed = functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2)

    layer, states, positions = drafter.layers[1], torch.randn(1, 6, 16), torch.arange(6)[None]
    layer.load_state_dict(gemma.layers[0].state_dict(), assign=True)
    layer.self_attn.attend = attend
    expected = gemma(inputs_embeds=states, output_hidden_states=True).hidden_states[1]
    torch.testing.assert_close(layer(positions, states), expected, atol=1e-4, rtol=0)
