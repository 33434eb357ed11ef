import sys

import peft
import pytest
import torch
from safetensors.torch import save_file
from source_kit import assert_refused, assert_same_logits, edit_json, save_tokenizer, tiny_model

from specc.frontend.sources.load import load_source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_adapter(tmp_path, *, vocabulary=None, **options):
    base = tiny_model(tie_word_embeddings=True)
    base.save_pretrained(tmp_path / "base")
    save_tokenizer(tmp_path / "base")
    base = type(base).from_pretrained(tmp_path / "base")
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    options = {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options
    model = peft.get_peft_model(base, peft.LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "tuned")
    return model.eval()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True, "use_rslora": True},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["lm_head"], "target_modules": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "target_modules": ["lm_head"]},
        {"trainable_token_indices": [1, 3]},
        {"vocabulary": 36},
        {"vocabulary": 36, "target_modules": ["lm_head"]},
    ],
    ids=str,
)
def test_the_merged_model_matches_the_adapted_one(tmp_path, options):
    adapted = save_adapter(tmp_path, **options)
    base_file = (tmp_path / "base/model.safetensors").read_bytes()
    source = load_source(tmp_path / "tuned")
    assert (source.name, source.context, source.text.eos_id) == ("tuned", 64, 2)
    assert not any("lora" in name for name, _ in source.model.named_parameters())
    assert_same_logits(source, adapted, atol=1e-5)
    assert (tmp_path / "base/model.safetensors").read_bytes() == base_file


def test_a_peft_model_object_is_not_merged_in_place(tmp_path):
    adapted = save_adapter(tmp_path)
    assert_same_logits(load_source(adapted), adapted)
    assert any("lora" in name for name, _ in adapted.named_parameters())


def test_the_adapters_tokenizer_wins_and_its_base_may_be_relative(tmp_path):
    save_adapter(tmp_path)
    save_tokenizer(tmp_path / "tuned", "tuned")
    edit_json(tmp_path / "tuned/adapter_config.json", base_model_name_or_path="../base")
    assert '"tuned"' in load_source(tmp_path / "tuned").text.tokenizer_json


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"megatron_config": {"a": 1}}, "Megatron"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "./gone"}, "base_model_name_or_path.*gone does not exist"),
        ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, "lacks .*k_proj.lora_A"),
        ({"target_modules": ["q_proj"]}, "no use for .*v_proj.lora_A"),
        ({"target_modules": ["c_attn"]}, "does not fit its base"),
        ({"r": 4}, "wrong shape for .*lora_A"),
    ],
)
def test_adapters_that_cannot_be_merged(tmp_path, changes, match):
    save_adapter(tmp_path)
    edit_json(tmp_path / "tuned/adapter_config.json", **changes)
    assert_refused(tmp_path / "tuned", match)


def test_added_tokens_are_not_given_random_head_rows(tmp_path):
    save_adapter(tmp_path)
    tiny_model().save_pretrained(tmp_path / "base")
    tensors = {"base_model.model.model.embed_tokens.weight": torch.zeros(36, 16)}
    save_file(tensors, tmp_path / "tuned/adapter_model.safetensors")
    assert_refused(tmp_path / "tuned", "36 tokens in only one")


def test_missing_parts_of_an_adapter(tmp_path, monkeypatch):
    save_adapter(tmp_path)
    weights = tmp_path / "tuned/adapter_model.safetensors"
    assert_refused(weights, "name its folder")
    monkeypatch.setitem(sys.modules, "peft", None)
    assert_refused(tmp_path / "tuned", "pip install peft")
    weights.unlink()
    assert_refused(tmp_path / "tuned", "no adapter_model.safetensors")
