"""A checkpoint's own MTP head, against transformers' `MtpModel`."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from drafter_kit import assert_speculation_changes_no_token, later_rounds, observed
from kit import block, rounds_of, tiny, tokens
from safetensors.torch import load_file, save_file
from tiers import beyond_ci
from transformers.modeling_layers import MtpModel

import specc
from specc.cli import main
from specc.compiler.drafter_names import RELEASED
from specc.drafters.mtp import Mtp
from specc.drafters.reading import read_pair
from specc.ir.errors import CompileError
from specc.ir.lazy import LazyTensor

pytestmark = pytest.mark.filterwarnings("ignore:only .* of first drafts")

ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
QWEN = {"head_dim": 16, "rope_parameters": ROPE}
HYBRID = QWEN | {"layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
SOFTMAX = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
SIGMOID = EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8}
LATENT |= {"v_head_dim": 12, "num_key_value_heads": 4}
# The family, its sizes, and the target's layer that the head's is like.
TARGETS = {
    "qwen": ("Qwen3", {"head_dim": 16}, 1),
    "qwen hybrid": ("Qwen3_5Text", HYBRID, 1),
    "qwen hybrid with experts": ("Qwen3_5MoeText", HYBRID | SOFTMAX, 1),
    "qwen next": ("Qwen3Next", HYBRID | SOFTMAX, 1),
    "glm": ("Glm4Moe", SIGMOID | {"head_dim": 16}, 1),
    "deepseek": ("DeepseekV3", SIGMOID | LATENT, 1),
}
QWEN_NAMES = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]
DEEPSEEK_NAMES = ["enorm", "hnorm", "eh_proj", "shared_head.norm"]


def save_with_head(kind, folder, dtype=torch.float32, target=None):
    """Under the names that its family's releases use."""
    family, sizes, like = target or TARGETS[kind]
    model = tiny(family, **sizes).to(dtype)
    model.save_pretrained(folder)
    tiny(family, seed=1, **sizes).to(dtype).save_pretrained(folder / "other")
    tensors, other = (load_file(each / "model.safetensors") for each in (folder, folder / "other"))
    is_qwen, further = kind.startswith("qwen"), f"model.layers.{model.config.num_hidden_layers}."
    layer, parts, names = (
        ("mtp.layers.0.", "mtp.", QWEN_NAMES) if is_qwen else (further, further, DEEPSEEK_NAMES)
    )
    for name, tensor in other.items():
        if match := re.fullmatch(rf".*layers\.{like}\.(.*)", name):
            tensors[layer + match[1]] = tensor
    for name, shape in zip(names, [[48], [48], [48, 96], [48]], strict=True):
        tensors[f"{parts}{name}.weight"] = (0.3 * torch.randn(shape) + (len(shape) == 1)).to(dtype)
    if not is_qwen:
        tensors[f"{further}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{further}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def change(folder, config=None, keep=lambda name: True, tensors=None):
    stored = load_file(folder / "model.safetensors")
    kept = {name: each.clone() for name, each in stored.items() if keep(name)}
    save_file(kept | (tensors or {}), folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | (config or {}))
    )
    return folder


class Reference:
    def __init__(self, folder):
        self.target = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        config = self.target.config
        config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
        self.target._keys_to_ignore_on_load_unexpected = ["^mtp", rf"layers\.{config.num_hidden_layers}\."]
        self.head = MtpModel.from_pretrained(self.target).eval()

    @torch.no_grad()
    def logits(self, text, drafts):
        """After the text, and after each of these drafts in turn."""
        states, found = self.target.base_model(torch.tensor([text[:-1]])).last_hidden_state, []
        for count in range(len(drafts) + 1):
            following = torch.tensor([text[1:] + drafts[:count]])
            positions = torch.arange(1, following.shape[1] + 1)[None]
            output = self.head.forward_layer(0, states, positions, None, input_ids=following)[:, -1:]
            states = torch.cat([states, output], 1)
            found.append(self.target.lm_head(output)[0, 0].numpy())
        return np.stack(found)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_with_head("qwen", tmp_path_factory.mktemp("qwen"))


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        ("qwen", "torch"),
        *(pytest.param(each, "torch", marks=pytest.mark.slow) for each in ("qwen hybrid", "deepseek")),
        *(pytest.param(each, "tvm", marks=beyond_ci) for each in TARGETS),
    ],
)
def test_a_head_drafts_as_transformers_does_and_changes_no_token(kind, backend, tmp_path, no_probe):
    folder = save_with_head(kind, tmp_path / "model")
    reference, prompt = Reference(folder), tokens(29)
    with observed(folder, "mtp", tmp_path / "out", backend=backend, max_draft_tokens=3) as model:
        for text, drafts, logits in later_rounds(model, prompt, 3):
            np.testing.assert_allclose(logits, reference.logits(text, drafts[:2]), atol=1e-3)
        # In a tree, each of the first draft's likeliest siblings is followed in its own right.
        rounds_of(model).run([block(prompt, 0, 29, range(3), scored=1, draft_steps=2, tree_size=3)])
        first, second = (rounds_of(model).memory.live(f"draft_logits{step}").copy() for step in (0, 1))
        text = prompt + model.generate(prompt, max_tokens=1).token_ids
        expected = [reference.logits(text, [each])[1] for each in np.argsort(-first[0])[:3].tolist()]
        np.testing.assert_allclose(second, expected, atol=1e-3)
        assert_speculation_changes_no_token(model, 3)


def test_the_head_is_the_default_and_ngram_turns_it_off(qwen):
    assert [read_pair(qwen, each, None, False)[1].kind for each in (None, "ngram")] == ["mtp", "ngram"]


def test_a_head_is_like_the_last_layer_that_has_its_modules(tmp_path):
    """GLM-5's last layer shares an earlier layer's indexer, and its head has one of its own."""
    kinds = {"num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"]}
    folder = save_with_head("glm-5", tmp_path, target=("GlmMoeDsa", SIGMOID | LATENT | kinds, 1))
    layer = read_pair(folder, "mtp", None, False)[1].decoder.layers[0]
    assert layer.self_attn.indexer is not None and hasattr(layer.mlp, "experts")


def test_a_head_s_experts_stay_in_their_file(tmp_path):
    head = read_pair(save_with_head("glm", tmp_path, torch.bfloat16), "mtp", None, False)[1]
    assert isinstance(head.decoder.layers[0].mlp.experts.gate_up_proj, LazyTensor)
    assert head.join.eh_proj.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"config": {"mtp_num_hidden_layers": 1}, "keep": lambda name: "mtp" not in name},
            "declares an MTP head in its config, but its files hold none",
        ),
        ({"keep": lambda name: name != "mtp.fc.weight"}, "lacks eh_proj.weight"),
        ({"keep": lambda name: "mtp.layers" not in name}, "lacks a layer"),
        ({"tensors": {"mtp.gate.weight": torch.zeros(48, 48)}}, "has no use for mtp.gate.weight"),
        ({"tensors": {"mtp.layers.0.mlp.up_proj.weight": torch.zeros(3, 48)}}, "wrong shape for .*up_proj"),
    ],
)
def test_a_head_that_cannot_be_read_is_refused_if_asked_for_and_else_explained(tmp_path, changes, cause):
    folder = change(save_with_head("qwen", tmp_path), **changes)
    with pytest.raises(specc.SpeccError, match=cause):
        read_pair(folder, "mtp", None, False)
    drafter = read_pair(folder, None, None, False)[1]
    assert drafter.kind == "ngram" and re.search(cause, drafter.warning)


def test_a_model_with_no_head_says_so_only_if_asked(target):
    with pytest.raises(specc.SpeccError, match="has no MTP head"):
        read_pair(target, "mtp", None, False)
    assert read_pair(target, None, None, False)[1].warning is None


def test_a_default_head_that_does_not_compile_gives_way(qwen, tmp_path, monkeypatch, capsys):
    def propose(*_):
        raise CompileError("its layer has no lowering")

    monkeypatch.setattr(Mtp, "propose", propose)
    command = ["compile", str(qwen), "--backend", "torch", "--context", "8", "-o", str(tmp_path / "out")]
    assert main(command) == 0
    assert re.search(r"warning: drafting with ngram.*its layer has no lowering", capsys.readouterr().err)
    assert main([*command, "--draft", "mtp"]) != 0


@pytest.mark.slow
def test_auto_takes_a_released_drafter_and_compile_mentions_it(
    tmp_path, target, monkeypatch, capsys, no_probe
):
    def compiled(name, *options):
        output = str(tmp_path / "out")
        assert (
            main(
                [
                    "compile",
                    str(tmp_path / name),
                    "--backend",
                    "torch",
                    "--context",
                    "8",
                    "--max-draft-tokens",
                    "1",
                    "-o",
                    output,
                    *options,
                ]
            )
            == 0
        )
        return "".join(capsys.readouterr())

    for name in ("known", "its-drafter"):
        target.save_pretrained(tmp_path / name)
    monkeypatch.setitem(RELEASED, "Known", str(tmp_path / "its-drafter"))
    assert re.search(r"has been released for this model: add\s+--draft", compiled("known"))
    assert "its-drafter (small model)" in compiled("known", "--draft", "auto")
    assert "No released drafter is known" in compiled("its-drafter", "--draft", "auto")
