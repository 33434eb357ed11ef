"""A GGUF file that is faulty, or that asks for what we do not do, gets one line."""

import random
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from gguf_blocks import random_blocks
from gguf_kit import SIZES, TOKENS, write, write_llama
from kit import tiny
from source_kit import assert_refused, assert_same_logits, save_tokenizer

from specc import SpeccError
from specc.frontend.sources.gguf.container import read_container
from specc.frontend.sources.gguf.header import LaterType
from specc.frontend.sources.load import load_source
from specc.ir.codes import codes_of
from specc.ir.lazy import read

TYPE = gguf.GGMLQuantizationType
LAST = b"output.weight"  # the last tensor; its rank, two sizes, type and offset follow its name


@pytest.fixture(scope="module")
def model():
    return tiny(**SIZES, num_hidden_layers=1)


@pytest.fixture(scope="module")
def sound(model, tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("gguf") / "a.gguf", model=model, kind=TYPE.Q8_0).read_bytes()


def test_keys_and_tensors_are_those_of_the_librarys_reader(sound, tmp_path):
    (path := tmp_path / "a.gguf").write_bytes(sound)
    ours, theirs = read_container(path), gguf.GGUFReader(path)
    expected = {key: each.contents() for key, each in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.metadata == expected | {"llama.attention.layer_norm_rms_epsilon": 1e-6}
    assert list(ours.tensors) == [each.name for each in theirs.tensors]
    for each in theirs.tensors:
        assert np.array_equal(read(ours.tensors[each.name]), gguf.dequantize(each.data, each.tensor_type))


@pytest.mark.parametrize(
    ("after", "skip", "code", "value", "says"),
    [
        (b"GGUF", 0, "<I", 1, "version 1"),
        (b"GGUF", 0, ">I", 3, "big-endian"),
        (b"GGUF", 4, "<Q", 1 << 60, "65,536 keys or tensors"),
        (b"GGUF", 12, "<Q", 1 << 60, "65,536 keys or tensors"),
        (b"GGUF", 20, "<Q", 1 << 60, "runs past its end"),
        (b"general.architecture", 0, "<I", 99, "damaged"),
        (b"ggml.tokens", 8, "<Q", 1 << 60, "2,097,152 values"),
        (b"ggml.token_type", 8, "<Q", 1 << 20, "runs past its end"),
        (b"blk.0.attn_k", -1, "c", b"q", "repeats blk.0.attn_q.weight"),
        (b"attn_q.weight", 12, "<Q", 32, "sizes and offsets that disagree"),
        (b"attn_q.weight", 20, "<I", 2, "sizes and offsets that disagree"),
        (LAST, 0, "<I", 1 << 30, "4 dimensions"),
        (LAST, 4, "<Q", 33, "which Q8_0 cannot have"),
        (LAST, 12, "<Q", 1 << 60, "is truncated"),
        (LAST, 20, "<I", 139, "output.weight as type 139"),
    ],
)
def test_a_header_that_lies(sound, tmp_path, after, skip, code, value, says):
    data = bytearray(sound)
    struct.pack_into(code, data, data.rindex(after) + len(after) + skip, value)
    (tmp_path / "a.gguf").write_bytes(data)
    assert_refused(tmp_path / "a.gguf", says)


@pytest.mark.parametrize("length", [4, 30, 3000, -100])
def test_a_truncated_file(sound, tmp_path, length):
    (tmp_path / "a.gguf").write_bytes(sound[:length])
    assert_refused(tmp_path / "a.gguf", "is truncated")


@pytest.mark.slow
def test_the_command_refuses_it_before_it_imports_torch(sound, tmp_path):
    (path := tmp_path / "a.gguf").write_bytes(sound[:-100])
    program = "import sys, specc.cli; sys.modules['torch'] = None; sys.exit(specc.cli.main())"
    done = subprocess.run([sys.executable, "-c", program, "run", path, "Hi"], capture_output=True, text=True)
    assert done.returncode == 1 and "a.gguf is truncated" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("call", "count"), [(read_container, 150), pytest.param(load_source, 100, marks=pytest.mark.slow)]
)
def test_a_mutated_header_is_read_or_refused(sound, tmp_path, call, count):
    generator, refused = random.Random(0), 0
    first, last = sound.index(b"llama.context_length"), sound.rindex(LAST) + len(LAST) + 32
    for number in range(count):
        data = bytearray(sound)
        # Most of the header is the vocabulary.
        at = generator.randrange(
            *generator.choice([(4, 200), (4, last), (first, first + 400), (first, last)])
        )
        size = generator.choice([1, 1, 4])
        data[at : at + size] = generator.choice([bytes(size), b"\xff" * size, generator.randbytes(size)])
        (path := tmp_path / f"{number}.gguf").write_bytes(data)
        try:
            call(path)
        except SpeccError as error:
            refused += 1
            assert str(error).isprintable() and "; " in str(error), (at, error)
        path.unlink()
    assert count // 4 < refused < count


def test_shards(model, tmp_path):
    write_llama(tmp_path / "a.gguf", model=model, split_max_tensors=6, small_first_shard=True)
    first, second, third = sorted(tmp_path.iterdir())
    assert_same_logits(load_source(first), model)
    assert_refused(second, "is not the first shard")
    third.unlink()
    assert_refused(first, "a-00003-of-00003.gguf is missing")
    third.symlink_to(second)
    assert_refused(first, "is not shard 3 of a-00001-of-00003.gguf")
    assert_refused(first.rename(tmp_path / "a.gguf"), "renamed")


@pytest.mark.parametrize(
    ("keys", "tensors", "says"),
    [
        ({".general.type": "adapter"}, {}, "of type adapter"),
        ({"attention.clamp_kqv": 8.0}, {}, "sets llama.attention.clamp_kqv"),
        ({".prism.hadamard.version": 1}, {}, "sets prism.hadamard.version"),
        ({"rope.dimension_count": 8}, {}, "llama.rope.dimension_count = 8"),
        ({"rope.scaling.type": "other"}, {}, "llama.rope.scaling.type = other"),
        ({"rope.freq_base": float("nan")}, {}, "llama.rope.freq_base = nan"),
        ({"attention.causal": False}, {}, "llama.attention.causal = False"),
        ({"block_count": 1 << 30}, {}, "llama.block_count = 1073741824"),
        ({"block_count": 2}, {}, "lacks blk.1.attn_k.weight"),
        ({"embedding_length": None}, {}, "lacks the key llama.embedding_length"),
        ({"feed_forward_length": 1 << 30}, {}, "wrong shape for blk.0.ffn_down.weight"),
        ({"attention.head_count": "four"}, {}, "do not make a model"),
        ({}, {"blk.0.attn_q.scale": torch.ones(1)}, "no use for blk.0.attn_q.scale"),
        ({}, {"blk.0.ffn_up.weight": (np.zeros((32, 80), np.uint8), TYPE.Q8_1)}, "Q8_1 is not supported"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused_by_name(model, tmp_path, keys, tensors, says):
    assert_refused(write_llama(tmp_path / "a.gguf", keys, tensors, model), says)


def test_an_unknown_architecture_and_a_drafter(tmp_path):
    assert_refused(write(tmp_path / "a.gguf", "rwkv7", {}, {}), "the architecture rwkv7")
    assert_refused(write(tmp_path / "b.gguf", "dflash", {}, {}), "is a drafter, not a target")


def test_the_file_alone_gives_the_settings(model, tmp_path):
    (tmp_path / "config.json").write_text("{")
    keys = {".general.sampling.temp": 0.6, ".general.sampling.top_k": 20, ".someone.note": "text"}
    source = load_source(write_llama(tmp_path / "a.gguf", keys, model=model))
    assert (source.name, source.context, source.end_ids) == ("a.gguf", 160, (258, 257))
    assert source.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert source.text.special_tokens["eos_token"] == TOKENS[258]


def test_a_named_tokenizer_takes_the_place_of_an_unknown_one(model, tmp_path):
    path = write_llama(tmp_path / "a.gguf", {".tokenizer.ggml.pre": "unheard-of"}, model=model)
    assert_refused(path, "unheard-of")
    save_tokenizer(tmp_path / "words")
    assert load_source(path, tokenizer=tmp_path / "words").end_ids == (258, 257, 2)


@pytest.mark.parametrize("kind", [TYPE.NVFP4, LaterType.F8_E4M3])
def test_a_scale_beside_a_matrix_becomes_part_of_its_codes(tmp_path, monkeypatch, kind):
    monkeypatch.setitem(gguf.GGML_QUANT_SIZES, LaterType.F8_E4M3, (1, 1))
    if kind is TYPE.NVFP4:
        blocks = random_blocks("NVFP4", 6, 64)
        values = torch.from_numpy(gguf.dequantize(blocks, kind))
    else:
        floats = torch.randn(6, 64).to(torch.float8_e4m3fn)
        blocks, values = floats.view(torch.uint8).numpy(), floats.float()
    scales, experts = torch.tensor([0.25, 4.0]), (blocks.reshape(2, 3, -1), kind)
    tensors = {"a.weight": experts, "a.scale": scales, "a.input_scale": scales, "b.weight": experts}
    found = read_container(write(tmp_path / "a.gguf", "llama", {}, tensors)).tensors
    assert list(found) == ["a.weight", "b.weight"] and codes_of(found["a.weight"][1]) is not None
    assert torch.equal(read(found["a.weight"]), values.view(2, 3, 64) * scales[:, None, None])
    assert torch.equal(read(found["b.weight"]), values.view(2, 3, 64))
