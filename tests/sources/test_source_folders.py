import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file
from source_kit import LFS_POINTER, assert_refused, assert_same_logits, edit_json, tiny_model

from specc.frontend.sources.config import read_config
from specc.frontend.sources.load import load_source
from specc.frontend.sources.tensors import read_tensors


@pytest.fixture
def folder(tmp_path):
    tiny_model().save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gpt2"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_folder_gives_the_saved_model(tmp_path, family, tied):
    model = tiny_model(family, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "tiny")
    source = load_source(tmp_path / "tiny")
    assert (source.name, source.context, source.end_ids, source.text) == ("tiny", 64, (2,), None)
    assert not any(module.training for module in source.model.modules())
    assert source.model.model.config._attn_implementation == "sdpa"
    assert len(list(source.model.parameters())) == len(list(model.parameters()))
    assert_same_logits(source, model)


def test_a_mixture_of_experts(tmp_path):
    model = tiny_model("mixtral", num_local_experts=2)
    model.save_pretrained(tmp_path)
    source = load_source(tmp_path)
    assert_same_logits(source, model, atol=1e-6)


def test_safetensors_shards(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    assert_same_logits(load_source(tmp_path), model)
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    assert_refused(tmp_path, f"{shard.name} is missing")
    (tmp_path / "model.safetensors.index.json").unlink()
    assert_refused(tmp_path, "no .index.json")


def test_bin_shards(folder):
    tensors = read_tensors(folder)
    shard_of = {key: f"part{index % 2}.bin" for index, key in enumerate(tensors)}
    for shard in set(shard_of.values()):
        torch.save({key: tensors[key].clone() for key in tensors if shard_of[key] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "several weight files")
    index = folder / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": shard_of}))
    assert_same_logits(load_source(folder), tiny_model())

    torch.save(tensors, folder / "part1.bin")
    assert_refused(folder, "repeats .* from another shard")
    edit_json(index, weight_map={"a": "../other.bin"})
    assert_refused(folder, "not a file in its folder")
    edit_json(index, weight_map=None)
    assert_refused(folder, "no weight_map")


def test_the_dtype_is_that_of_the_tensors_not_of_a_stale_config(tmp_path):
    tiny_model().bfloat16().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", dtype="float16")
    assert {p.dtype for p in load_source(tmp_path).model.parameters()} == {torch.bfloat16}


def test_loading_is_quiet_and_restores_logging(folder, capfd):
    level = logging.getLogger("transformers").level
    tensors = load_file(folder / "model.safetensors") | {"model.layers.0.attn.masked_bias": torch.ones(1)}
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    capfd.readouterr()
    load_source(folder)
    assert capfd.readouterr() == ("", "")
    assert logging.getLogger("transformers").level == level


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"num_hidden_layers": 3}, r"lacks model\.layers\.2\..* and 6 more"),
        ({"num_hidden_layers": 1}, r"no use for model\.layers\.1\."),
        ({"vocab_size": 40}, r"wrong shape for lm_head.weight \(\[32, 16\], expected \[40, 16\]\)"),
        ({"hidden_size": "wide"}, "invalid config.json"),
        ({"hidden_act": "nope"}, "cannot be loaded as a LlamaForCausalLM"),
        ({"max_position_embeddings": 0}, "max_position_embeddings = 0"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"model_type": None}, "no model_type"),
        ({"model_type": "novel", "architectures": ["NovelLM"]}, "NovelLM .* does not know"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "BertForMaskedLM, an encoder-only"),
        ({"model_type": "t5", "architectures": ["T5Model"]}, "T5Model, an encoder-decoder"),
        ({"architectures": ["LlamaForTokenClassification"]}, "Classification, not a causal"),
        ({"architectures": ["MyForCausalLM"], "auto_map": {"AutoModel": "my.My"}}, "needs remote code"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(folder, changes, match):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, match)


def test_remote_code_is_not_run_even_with_the_flag(folder):
    (folder / "my.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "my.C", "AutoModelForCausalLM": "my.M"})
    assert_same_logits(load_source(folder, trust_code=True), tiny_model())
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("key", "dtype", "match"),
    [
        ("qweight", torch.int32, "lm_head.qweight"),
        ("weight", torch.float8_e4m3fn, "float8_e4m3fn"),
        ("weight", torch.int8, "int8"),
    ],
)
def test_quantized_tensors_are_refused_when_the_config_is_silent(folder, key, dtype, match):
    save_file({f"lm_head.{key}": torch.zeros(32, 16).to(dtype)}, folder / "model.safetensors")
    assert_refused(folder, match)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "model.safetensors"])
def test_broken_files_are_named(folder, file):
    whole = (folder / file).read_bytes()
    for content, match in [
        (b"", "is empty"),
        (LFS_POINTER, "is a Git LFS"),
        (whole[:-20], "is (trunc|not valid)"),
    ]:
        (folder / file).write_bytes(content)
        assert_refused(folder, f"{file} {match}")


def test_missing_parts(folder):
    (folder / "config.json").write_text("[]")
    assert_refused(folder, "JSON object")
    (folder / "config.json").write_bytes(b"\xff\xfe{")
    assert_refused(folder, "not UTF-8")
    (folder / "config.json").unlink()
    assert_refused(folder, "no config.json")
    assert_refused(folder, "no config.json", call=read_config)
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "no weights")
    (folder / "q4.gguf").write_bytes(b"GGUF")
    assert_refused(folder, "GGUF")


def test_a_byte_order_mark_is_tolerated(folder):
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert load_source(folder).context == 64


def test_the_generation_config_names_the_end_ids(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 0, 7])
    assert load_source(folder).end_ids == (7, 0)
    edit_json(folder / "generation_config.json", eos_token_id=None)
    assert load_source(folder).end_ids == (2,)
    edit_json(folder / "generation_config.json", eos_token_id="</s>")
    assert_refused(folder, "eos_token_id")


def test_yarn_in_the_old_spelling_is_kept_and_extends_the_context(folder):
    yarn = {"factor": 4.0, "original_max_position_embeddings": 64}
    config = read_config(folder)
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": {"type": "yarn", **yarn}}))
    source = load_source(folder)
    assert source.context == 256
    assert_same_logits(source, tiny_model(rope_parameters={"rope_type": "yarn", "rope_theta": 1e4, **yarn}))


def test_the_current_folder_has_a_name(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert load_source(".").name == "tiny"
