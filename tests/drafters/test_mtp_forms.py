"""MTP heads that are not one plain layer of their target's kind."""

import copy
import re

import numpy as np
import pytest
import torch
import transformers
from census.instances import enlivened, tiny_instance, tiny_multimodal
from drafter_kit import assert_speculation_changes_no_token, later_rounds, observed
from kit import tokens
from safetensors.torch import load_file, save_file
from tiers import beyond_ci
from transformers.masking_utils import create_compression_mask
from transformers.modeling_layers import MtpModel

from specc.drafters.reading import read_pair, stand_in_drafter

pytestmark = pytest.mark.filterwarnings("ignore:only .* of first drafts")


def save(target, other, folder, layers, parts):
    """The head has `other`'s layers, under the prefixes that `layers` gives for their numbers."""
    target.save_pretrained(folder)
    other.save_pretrained(folder / "other")
    tensors = load_file(folder / "model.safetensors") | {
        name: x.detach().clone() for name, x in parts.items()
    }
    for name, tensor in load_file(folder / "other" / "model.safetensors").items():
        match = re.fullmatch(r".*layers\.(\d+)\.((?!hc_).*)", name)
        if match and int(match[1]) in layers:
            tensors[layers[int(match[1])] + match[2]] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def joining(prefix, norm):
    """The usual join's tensors, and its function."""
    enorm, hnorm = (enlivened(copy.deepcopy(norm)) for _ in range(2))
    matrix = 0.2 * torch.randn(64, 128)
    parts = {"enorm": enorm.weight, "hnorm": hnorm.weight, "eh_proj": matrix}
    named = {f"{prefix}{name}.weight": each for name, each in parts.items()}
    return named, lambda embeddings, states: torch.cat([enorm(embeddings), hnorm(states)], -1) @ matrix.T


def normed_states(target):
    return lambda ids: target.get_decoder()(ids, use_cache=False).last_hidden_state


def nemotron(folder):
    """Two layers: attention, then experts. transformers has no such head, so this follows vLLM's."""
    target = tiny_instance("nemotron_h", num_nextn_predict_layers=1)
    other, (parts, join) = enlivened(copy.deepcopy(target)), joining("mtp.layers.0.", target.model.norm_f)
    attention, experts = (other.config.layer_types.index(each) for each in ("full_attention", "moe"))
    parts["mtp.layers.1.final_layernorm.weight"] = other.model.norm_f.weight
    save(target, other, folder, {attention: "mtp.layers.0.", experts: "mtp.layers.1."}, parts)

    def step(ids, states):
        x = join(target.model.embeddings(ids), states)
        return (other.model.norm_f(other.model.layers[experts](other.model.layers[attention](x))),) * 2

    return target, normed_states(target), step


def glm_flash(folder):
    """One residual stream, where the target has four. This follows llama.cpp's."""
    target = tiny_multimodal("glm5_next")
    other = enlivened(copy.deepcopy(target))
    config, ours = target.config.text_config, other.get_decoder()
    like = config.layer_types.index("indexed_attention")
    prefix, layer = f"model.language_model.layers.{config.num_hidden_layers}.", ours.layers[like]
    parts, join = joining(prefix, ours.norm)
    parts[f"{prefix}shared_head.norm.weight"] = ours.norm.weight
    save(target, other, folder, {like: prefix}, parts)

    def step(ids, states):
        x = join(target.get_input_embeddings()(ids), states)
        mask = create_compression_mask(config=config, inputs_embeds=x, attention_mask=None, cache=None)
        x = x + layer.self_attn(hidden_states=layer.input_layernorm(x), attention_mask=mask)[0]
        return (ours.norm(x + layer.mlp(layer.post_attention_layernorm(x))),) * 2

    return target, normed_states(target), step


def qwen4(folder, name="qwen4_moe_text"):
    """Four residual streams, which are taken before they are mixed."""
    target = tiny_instance(name)
    other = enlivened(copy.deepcopy(target))
    shapes = {"pre_fc_norm_embedding": [64], "pre_fc_norm_hidden": [256]}
    shapes |= {"fc_embedding": [64, 64], "fc_hidden": [64, 64]}
    parts = {f"mtp.{key}.weight": 0.2 * torch.randn(shape) for key, shape in shapes.items()}
    parts |= other.model.hyper_connection_mixer.state_dict(prefix="mtp.hyper_connection_mixer.")
    save(target, other, folder, {1: "mtp.layers.0."}, parts)

    target = transformers.AutoModelForCausalLM.from_pretrained(folder)
    target.config.num_mtp_layers, target.config.mtp_layer_types = 1, ["indexed_attention"]
    head, streams = MtpModel.from_pretrained(target).eval(), []
    for owner in (target.model, head.layers[0]):
        owner.hyper_connection_mixer.register_forward_pre_hook(lambda _, given: streams.append(given[0]))

    def states(ids):
        target.model(ids, use_cache=False)
        return streams.pop()

    def step(ids, states):
        positions = torch.arange(1, ids.shape[1] + 1).expand(4, 1, -1)
        return head.forward_layer(0, states, positions, None, input_ids=ids), streams.pop()

    return target, states, step


@torch.no_grad()
def expected_logits(target, states_of, step, text, drafts):
    """After the text, and after each draft in turn. `step` gives the LM head's input and the next state."""
    states, found = states_of(torch.tensor([text[:-1]])), []
    for count in range(len(drafts) + 1):
        output, state = step(torch.tensor([text[1:] + drafts[:count]]), states)
        states = torch.cat([states, state[:, -1:]], 1)
        found.append(target.lm_head(output)[0, -1].numpy())
    return np.stack(found)


@pytest.mark.parametrize(
    ("make", "backend"),
    [
        *(pytest.param(each, "torch", marks=pytest.mark.slow) for each in (nemotron, qwen4)),
        pytest.param(glm_flash, "torch", marks=beyond_ci),
        pytest.param(lambda at: qwen4(at, "qwen4_exp_text"), "torch", marks=beyond_ci, id="qwen4_exp"),
        *(pytest.param(each, "tvm", marks=beyond_ci) for each in (nemotron, qwen4, glm_flash)),
    ],
)
def test_a_head_drafts_as_defined_and_changes_no_token(make, backend, tmp_path, no_probe):
    reference = make(tmp_path / "model")
    with observed(tmp_path / "model", "mtp", tmp_path / "out", backend=backend, max_draft_tokens=2) as model:
        for text, drafts, logits in later_rounds(model, tokens(29), 2):
            np.testing.assert_allclose(logits, expected_logits(*reference, text, drafts[:1]), atol=1e-3)
        assert_speculation_changes_no_token(model, 2)


@pytest.mark.slow
@pytest.mark.parametrize("make", [nemotron, qwen4, glm_flash])
def test_a_head_without_weights_has_the_shapes_of_the_stored_one(make, tmp_path):
    make(tmp_path)
    target, stored = read_pair(tmp_path, "mtp", None, False)
    ours, theirs = (
        {name: each.shape for name, each in head.named_parameters()}
        for head in (stored, stand_in_drafter("mtp", target))
    )
    assert ours == theirs
