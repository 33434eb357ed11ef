"""Compiling never holds the whole model."""

import ctypes
import itertools
import json
import re
import struct
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from kit import generated, tiny
from safetensors.torch import load_file, save_file
from source_kit import assert_same_logits, edit_json, tiny_model
from transformers import AutoModelForCausalLM

import specc
from specc.frontend.sources.load import load_source
from specc.frontend.sources.tensors import read_tensors
from specc.ir.lazy import LazyTensor
from specc.runtime.executors.machine import memory_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these read /proc and need sparse files")


def anonymous_bytes():
    ctypes.CDLL(None).malloc_trim(0)  # free holes in the heap depend on which tests ran before
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@contextmanager
def sampled_memory():
    samples, done = [anonymous_bytes()], threading.Event()

    def sample():
        while not done.wait(0.02):
            samples.append(anonymous_bytes())

    (sampler := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        done.set()
        sampler.join()


def save_mixture(folder, experts):
    """With a tensor for each expert's matrix, which transformers stacks."""
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 1, "num_local_experts": 2}
    tiny_model("mixtral", **sizes).bfloat16().save_pretrained(folder)
    tensors, block = load_file(folder / "model.safetensors"), "model.layers.0.block_sparse_moe"
    for expert, matrix in itertools.product(range(2, experts), ("w1", "w2", "w3")):
        first = tensors[f"{block}.experts.0.{matrix}.weight"]
        tensors[f"{block}.experts.{expert}.{matrix}.weight"] = first.roll(expert, 0)
    tensors[f"{block}.gate.weight"] = torch.randn(experts, 512).bfloat16()
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", num_local_experts=experts)


@pytest.mark.slow
def test_a_mixture_compiles_and_runs_in_a_fraction_of_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr("specc.codegen.torch.executor._MOST_DECODED_BYTES", 0)
    options = {"backend": "torch", "weights": "int4", "context": 40, "max_draft_tokens": 1}
    # This also loads the libraries, whose memory is not the model's.
    save_mixture(tmp_path / "small", 5)
    small = AutoModelForCausalLM.from_pretrained(tmp_path / "small")
    for name, model in (("from_files", tmp_path / "small"), ("from_memory", small)):
        specc.compile(model, output=tmp_path / name, **options).close()
    stored = [(tmp_path / name / "weights.bin").read_bytes() for name in ("from_files", "from_memory")]
    assert stored[0] == stored[1]

    save_mixture(tmp_path / "large", 192)
    size = (tmp_path / "large/model.safetensors").stat().st_size
    with sampled_memory() as samples, specc.compile(tmp_path / "large", **options) as model:
        assert len(model.generate([1, 2], max_tokens=2, ignore_eos=True).token_ids) == 2
    assert size > 300e6 and max(samples) - samples[0] < size / 3


def test_a_matrix_of_another_dtype_is_cast_only_when_it_is_read(tmp_path):
    model = tiny_model()
    model.lm_head.half()
    model.save_pretrained(tmp_path)
    source = load_source(tmp_path)
    assert [name for name, each in source.model.named_parameters() if isinstance(each, LazyTensor)] == [
        "model.lm_head.weight"
    ]
    assert_same_logits(source, model.float())


def test_a_file_larger_than_memory_is_mapped(tmp_path):
    rows = (2 * memory_bytes() + (64 << 30)) // 2048
    header = json.dumps({"w": {"dtype": "BF16", "shape": [rows, 1024], "data_offsets": [0, rows * 2048]}})
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", 256) + header.ljust(256).encode())
        file.seek(rows * 2048 - 2, 1)
        file.write(b"\x80\x3f")
    assert read_tensors(tmp_path)["w"][-1, -2:].tolist() == [0, 1]
    (tmp_path / "model.safetensors").unlink()


def test_every_stored_dtype_is_mapped_as_the_library_reads_it(tmp_path):
    names = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool float8_e4m3fn float8_e5m2"
    tensors = {name: (9 * torch.rand(3, 5)).to(getattr(torch, name)) for name in names.split()}
    tensors |= {"empty": torch.ones(0, 3), "number": torch.tensor(2.0)}
    save_file(tensors, tmp_path / "model.safetensors")
    torch.testing.assert_close(
        read_tensors(tmp_path), load_file(tmp_path / "model.safetensors"), atol=0, rtol=0
    )


@pytest.mark.slow
def test_a_checkpoint_of_mixed_dtypes_compiles_to_the_model_that_transformers_loads(tmp_path):
    model = tiny("GPT2", num_hidden_layers=1)
    for layer in (model.transformer.wpe, model.transformer.wte, model.transformer.h[0].attn.c_proj):
        layer.half()
    model.save_pretrained(tmp_path / "mixed")
    expected = generated(AutoModelForCausalLM.from_pretrained(tmp_path / "mixed", dtype="float32"), [1, 2], 8)
    with specc.compile(tmp_path / "mixed", backend="torch") as compiled:
        assert compiled.generate([1, 2], max_tokens=8).token_ids == expected
