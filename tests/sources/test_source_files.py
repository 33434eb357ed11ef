import errno
import os
import pickle
import zipfile
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import save_file
from source_kit import (
    IDS,
    LFS_POINTER,
    TouchesOnLoad,
    assert_refused,
    assert_same_logits,
    save_tokenizer,
    tiny_model,
)
from torch import nn

from specc.frontend.sources.load import load_source
from specc.frontend.sources.tensors import read_tensors


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


SAVERS = {
    "plain": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": save_file,
    "nested": lambda state, path: torch.save({"state_dict": state, "step": 3}, path),
    "wrapped": lambda state, path: torch.save({"model": prefixed("module._orig_mod.", state)}, path),
}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("name", ["model.pt", "weights.safetensors"])
def test_a_state_dict_beside_its_config_loads_whatever_its_name(tmp_path, saver, name):
    model = tiny_model()
    SAVERS[saver](model.state_dict(), tmp_path / name)
    assert_refused(tmp_path / name, "no config.json beside it")
    model.config.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    source = load_source(str(tmp_path / name))
    assert (source.name, source.context, source.text.eos_id) == (name, 64, 2)
    assert_same_logits(source, model)


@pytest.mark.parametrize("save", [torch.save, lambda model, path: path.write_bytes(pickle.dumps(model))])
def test_a_pickled_module_needs_the_flag(tmp_path, save):
    model = nn.Sequential(nn.Embedding(16, 4), nn.Dropout(), nn.Linear(4, 16))
    save(model, tmp_path / "model.pt")
    assert_refused(tmp_path / "model.pt", "runs code.*--trust-code")
    source = load_source(tmp_path / "model.pt", trust_code=True)
    assert torch.equal(source.model(IDS), model.eval()(IDS))


def test_a_pickled_hugging_face_model_brings_its_config(tmp_path):
    model = tiny_model()
    torch.save(model, tmp_path / "model.pt")
    source = load_source(tmp_path / "model.pt", trust_code=True)
    assert (source.context, source.end_ids) == (64, (2,))
    assert_same_logits(source, model)


def test_a_refused_pickle_has_not_run(tmp_path):
    torch.save({"w": TouchesOnLoad(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path / "pytorch_model.bin", "--trust-code")
    assert_refused(tmp_path, "--trust-code")
    assert_refused(tmp_path, "runs code.*safetensors", call=read_tensors)
    assert not (tmp_path / "ran").exists()


def test_a_pickle_whose_class_is_gone(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"\x80\x02cno_such_module\nModel\n.")
    assert_refused(tmp_path / "model.pt", "no_such_module.*PYTHONPATH", trust_code=True)


@pytest.mark.parametrize(
    ("content", "match"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "git lfs pull"),
        (b"GGUF\x03\0\0\0", "truncated"),
        (b"<!DOCTYPE html>", "web page"),
        (b'{"model_type": "llama"}', "JSON file"),
        (b"hello", "not a PyTorch, safetensors or GGUF file"),
    ],
)
def test_wrong_kinds_of_file(tmp_path, content, match):
    (tmp_path / "model.pt").write_bytes(content)
    assert_refused(tmp_path / "model.pt", match)


@pytest.mark.parametrize("saver", ["plain", "legacy", "safetensors"])
def test_truncated_files(tmp_path, saver):
    path = tmp_path / "model.pt"
    SAVERS[saver](tiny_model().state_dict(), path)
    whole = path.read_bytes()
    for size in (30, 300, len(whole) // 2, len(whole) - 9):
        path.write_bytes(whole[:size])
        assert_refused(path, "truncated or damaged")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_other_things_that_torch_saves(tmp_path):
    path = tmp_path / "model.pt"
    scripted = torch.jit.script(nn.Linear(2, 2))
    assert_refused(scripted, "TorchScript")
    scripted.save(path)
    assert_refused(path, "TorchScript", trust_code=True)
    torch.save(torch.ones(3), path)
    assert_refused(path, "holds a Tensor")
    torch.save(nn.Linear(2, 2, device="meta").state_dict(), path)
    assert_refused(path, "no data for bias, weight")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "hello")
    assert_refused(path, "zip file that PyTorch did not write")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)), "out of memory"),
        (
            RuntimeError(f"unable to mmap 9 bytes from file: {os.strerror(errno.ENOMEM)} (12)"),
            "out of memory",
        ),
        (MemoryError(), "out of memory"),
        (OSError(errno.EMFILE, os.strerror(errno.EMFILE)), "too many open files"),
    ],
)
def test_a_shortage_is_not_blamed_on_the_file(tmp_path, monkeypatch, error, cause):
    SAVERS["safetensors"](tiny_model().state_dict(), tmp_path / "model.pt")
    monkeypatch.setattr("specc.frontend.sources.mapped.map_file", Mock(side_effect=error))
    assert_refused(tmp_path / "model.pt", rf"model.pt failed \({cause}\)")
