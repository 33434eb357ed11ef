"""XPress against the package that defines it, and DSpine against a plain statement of its arithmetic."""

import json
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from drafter_kit import assert_speculation_changes_no_token, later_rounds, observed
from kit import VOCABULARY, tiny, tokens
from safetensors.torch import load_file, save_file
from test_dflash2 import MASK, features, layer_config, randomised
from tiers import beyond_ci

import specc
from specc.drafters.reading import read_released

BLOCK, CODE, RANK, CANDIDATES = 4, 12, 8, 5
DSPINE = {
    "block_size": BLOCK,
    "mask_token_id": MASK,
    "target_layer_ids": [-1, 0],
    "draft_block_causal": True,
    "selected_prefix_terminal": False,
    "selected_prefix_feature_writes": True,
    "selected_prefix_feature_write_mode": "independent",
    "selected_prefix_feature_layers": [1, 2],
    "selected_prefix_code_bridge": {"code_size": CODE, "rank": RANK, "eps": 1e-6},
    "selected_prefix_last_write_refine": {"kind": "exact_sender", "head_topk": CANDIDATES},
    "selected_prefix_terminal_residual_rank": 3,
}
BRIDGE = {"codebook": (VOCABULARY, CODE), "read_weight": (CODE, 48), "early_read_weights": (1, CODE, 48)}
BRIDGE |= {f"{name}.weight": (RANK, CODE) for name in ("gate", "predecessor_gate", "prev")}
BRIDGE |= {"gate.bias": (RANK,), "feature_write_weights": (2, 48, RANK), "out.weight": (CODE, RANK)}
BRIDGE |= {"terminal_residual_embedding": (VOCABULARY, 3), "terminal_residual_projection": (RANK, 3)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "from_anchor"), [("torch", False), pytest.param("tvm", True, marks=beyond_ci)]
)
@torch.no_grad()
def test_xpress(backend, from_anchor, tmp_path, monkeypatch, no_probe):
    monkeypatch.setitem(sys.modules, "speculators.train.data", MagicMock())  # it needs what is not installed
    package, target = pytest.importorskip("speculators.models.xpress"), tiny("Qwen3")
    config = package.XPressSpeculatorConfig(
        transformer_layer_config=layer_config(attn_implementation="eager"),
        draft_vocab_size=VOCABULARY,
        aux_hidden_state_layer_ids=[0, 1],
        sample_from_anchor=from_anchor,
        block_size=BLOCK,
        mask_token_id=MASK,
        xpress_rank=RANK,
    )
    drafter, count = randomised(package.XPressDraftModel(config)), BLOCK - 1 + from_anchor
    drafter.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
    drafter.lm_head.weight.copy_(target.lm_head.weight)
    drafter.save_pretrained(tmp_path)
    with observed(target, tmp_path, tmp_path / "out", backend=backend) as model:
        for text, drafts, found in later_rounds(model, tokens(12), count):
            anchors = torch.tensor([len(text) - 1]), torch.tensor([True])
            monkeypatch.setattr("speculators.models.dflash.core.select_anchors", lambda *_, a=anchors: a)
            ids = torch.tensor([text + [0] * BLOCK])
            taps, ones = features(target, ids[0].tolist()), torch.ones_like(ids)
            states, logits, *_ = drafter._backbone_forward(
                taps, ids, ones, taps[..., :48], ones * 0, max_anchors=1
            )
            before = torch.tensor([(text + drafts[: count - 1])[-BLOCK:]])
            expected = logits + drafter.refiner_head.block_bias(before, states)
            np.testing.assert_allclose(found, expected[0, -count:], atol=5e-4)
        assert_speculation_changes_no_token(model, count)


def save_dspine(folder, **changes):
    """Returns z-lab's DFlash, whose layers it shares, and the bridge's tensors."""
    config = layer_config(num_target_layers=2, dflash_config=DSPINE | changes, is_causal=True)
    backbone = randomised(pytest.importorskip("dflash.model").DFlashDraftModel(config))
    backbone.save_pretrained(folder)
    bridge = {name: 0.3 * torch.randn(shape) for name, shape in BRIDGE.items()}
    stored = bridge | {"independent_write_version": torch.tensor(1)}
    tensors = {f"selected_prefix_bridge.{name}": each for name, each in stored.items()}
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"is_causal": None})
    )
    return backbone, bridge


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", pytest.param("tvm", marks=beyond_ci)])
@torch.no_grad()
def test_dspine(backend, tmp_path, no_probe):
    target, (backbone, w), last = tiny("Qwen3"), save_dspine(tmp_path), {}
    reads = [w["early_read_weights"][0], w["read_weight"]]

    def written(layer, states, codes, senders, residual=0):
        gates = codes @ w["gate.weight"].T + w["gate.bias"] + senders @ w["predecessor_gate.weight"].T
        messages = gates.sigmoid() * (senders @ w["prev.weight"].T + residual)
        return states + states.norm(dim=1, keepdim=True) / 48**0.5 * (
            messages @ w["feature_write_weights"][layer].T
        )

    def after_layer(module, _, output):
        layer = list(backbone.layers).index(module)
        codes = torch.nn.functional.normalize(output[0, 1:] @ reads[layer].T) * CODE**0.5
        senders = torch.cat([w["codebook"][last["anchor"]][None] * CODE**0.5, codes[:-1]])
        last.update(states=output[0, 1:], codes=codes)
        return torch.cat([output[0, :1], written(layer, output[0, 1:], codes, senders)])[None]

    for layer in backbone.layers:
        layer.register_forward_hook(after_layer)
    with observed(target, tmp_path, tmp_path / "out", backend=backend) as model:
        for text, drafts, found in later_rounds(model, tokens(12), BLOCK - 1):
            last["anchor"], before = text[-1], [text[-1], *drafts[: BLOCK - 2]]
            block = target.model.embed_tokens(torch.tensor([[text[-1], *[MASK] * (BLOCK - 1)]]))
            positions = torch.arange(len(text) - 1 + BLOCK)[None]
            states = backbone(positions, noise_embedding=block, target_hidden=features(target, text[:-1]))
            candidates = target.lm_head(states[0, 1:]).topk(CANDIDATES).indices
            residual = w["terminal_residual_embedding"][before] @ w["terminal_residual_projection"].T
            redone = written(1, last["states"], last["codes"], w["codebook"][before] * CODE**0.5, residual)
            expected = target.lm_head(backbone.norm(redone)).gather(1, candidates)
            np.testing.assert_allclose(found, expected, atol=5e-4)
            assert drafts[: BLOCK - 1] == candidates.gather(1, expected.argmax(1, True))[:, 0].tolist()
        assert_speculation_changes_no_token(model, BLOCK - 1)


@pytest.mark.parametrize("changes", [{"selected_prefix_terminal": True}, {"conv_kernel_size": 2}])
@torch.no_grad()
def test_another_variant_of_dspine_is_refused_by_name(changes, tmp_path):
    save_dspine(tmp_path, **changes)
    with pytest.raises(specc.SpeccError, match=f"DSpine with .*{min(changes)}"):
        read_released(tmp_path)
