"""DFlash2 against the two packages that define it, on random weights. They are in tests/upstream.txt."""

import sys
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import transformers
from drafter_kit import draft_logits, observed
from kit import VOCABULARY, rounds_of, tiny, tokens

from specc.runtime.engine.request import Request

BLOCK, MASK, CANDIDATES = 6, 100, 7
OPTIONS = {"block_size": BLOCK, "mask_token_id": MASK, "selector_rank": 10, "selector_top_k": CANDIDATES}
OPTIONS |= {"conv_kernel_size": 3, "conv_group_size": 8}


def layer_config(**extra):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    window = {
        "layer_types": ["sliding_attention", "full_attention"],
        "use_sliding_window": True,
        "sliding_window": 7,
    }
    return transformers.Qwen3Config(**sizes, **heads, **window, **extra)


def randomised(drafter):
    torch.manual_seed(4)
    for name, parameter in drafter.named_parameters():
        if not name.startswith(("embed_tokens", "lm_head", "verifier")):
            parameter.normal_(float(parameter.ndim == 1), 0.6 if "codebook" in name else 0.2)
    return drafter.eval()


def features(target, text):
    """The states after no layers and after one."""
    return torch.cat(target(torch.tensor([text]), output_hidden_states=True).hidden_states[:2], -1)


def assert_rounds_match(target, folder, upstream, backend):
    """`upstream(text)` gives the drafts after a text and its anchor, and their candidates' scores."""
    with observed(target, folder, folder / "out", backend=backend) as model:
        assert model.artifact.manifest["drafter"]["kind"] == "dflash2"
        request = Request(tokens(12), 50, draft_tokens=BLOCK - 1)
        model._engine.submit(request)
        for _ in range(4):
            model._engine.step()
            drafts, scores = upstream(request.prompt + request.token_ids)
            assert rounds_of(model).memory.live("drafts")[0, : BLOCK - 1].tolist() == drafts
            np.testing.assert_allclose(np.sort(draft_logits(model, BLOCK - 1)[0]), np.sort(scores), atol=2e-4)


@pytest.mark.parametrize("backend", ["tvm", "torch"])
@pytest.mark.slow
@torch.no_grad()
def test_z_lab_s_format(backend, tmp_path):
    package, target = pytest.importorskip("dflash.model"), tiny("Qwen3")
    config = layer_config(num_target_layers=2, dflash_config=OPTIONS | {"target_layer_ids": [-1, 0]})
    drafter = randomised(package.DFlash2DraftModel(config))
    drafter.save_pretrained(tmp_path)

    def upstream(text):
        block = target.model.embed_tokens(torch.tensor([[text[-1], *[MASK] * (BLOCK - 1)]]))
        positions = torch.arange(len(text) - 1 + BLOCK)[None]
        states = drafter(positions, noise_embedding=block, target_hidden=features(target, text[:-1]))[:, 1:]
        drafts, ids, chances = drafter.propose(states, torch.tensor(text[-1:]), target.lm_head, 0.0)
        assert chances is None
        selector, before = drafter.candidate_selector, torch.tensor([text[-1], *drafts[0, :-1]])
        links = selector.predecessor_codebook(before) * selector.hidden_projection(states[0])
        scores = (
            target.lm_head(states[0]).gather(1, ids[0])
            + (selector.successor_codebook(ids[0]) @ links[..., None])[..., 0]
        )
        return drafts[0].tolist(), scores

    assert_rounds_match(target, tmp_path, upstream, backend)


@pytest.mark.parametrize(("backend", "from_anchor"), [("tvm", False), ("torch", True)])
@torch.no_grad()
@pytest.mark.slow
def test_the_speculators_format(backend, from_anchor, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "speculators.train.data", MagicMock())  # it needs what is not installed
    package, target = pytest.importorskip("speculators.models.dflash2"), tiny("Qwen3")
    config = package.DFlash2SpeculatorConfig(
        transformer_layer_config=layer_config(attn_implementation="eager"),
        draft_vocab_size=VOCABULARY,
        aux_hidden_state_layer_ids=[0, 1],
        sample_from_anchor=from_anchor,
        **OPTIONS | {"block_size": BLOCK - from_anchor},
    )
    drafter = randomised(package.DFlash2DraftModel(config))
    drafter.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
    drafter.lm_head.weight.copy_(target.lm_head.weight)
    drafter.save_pretrained(tmp_path)

    def upstream(text):
        """Its training pass, with the one anchor that it would otherwise draw at random."""
        anchors = torch.tensor([len(text) - 1]), torch.tensor([True])
        monkeypatch.setattr("speculators.models.dflash.core.select_anchors", lambda *_: anchors)
        ids = torch.tensor([text + [0] * BLOCK])
        taps, ones = features(target, ids[0].tolist()), torch.ones_like(ids)
        states, logits, *_ = drafter._backbone_forward(
            taps, ids, ones, taps[..., :48], ones * 0, max_anchors=1
        )
        drafts, scores = text[-1:], []
        for state, row in zip(states[0, 1 - BLOCK :], logits[0, 1 - BLOCK :], strict=True):
            candidates, linked = drafter.candidate_selector.select(row, state, torch.tensor(drafts[-1]))
            drafts.append(int(candidates[linked.argmax()]))
            scores.append(linked)
        return drafts[1:], torch.stack(scores)

    assert_rounds_match(target, tmp_path, upstream, backend)
