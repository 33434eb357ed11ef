"""The tokenizer, templates and end ids that a GGUF file's keys describe."""

import gzip

import pytest
from gguf import TokenType
from jinja2 import Template
from tokenizers import Regex, Tokenizer, pre_tokenizers

from specc.frontend.sources.gguf.pre_tokenizers import PRE_TOKENIZERS
from specc.frontend.sources.gguf.vocabulary import end_ids, text_assets
from specc.frontend.sources.text import load_named_tokenizer
from specc.runtime.errors import SpeccError
from tests.kit import SHARED
from tests.tiers import in_tiers

VOCABULARIES = SHARED / "vocabularies"
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())


def keys(**given):
    return {f"tokenizer.ggml.{key}": value for key, value in given.items() if value is not None}


def byte_level(*control, **given):
    """The control tokens come first."""
    plain = [*BYTES, "ab", "12", "Ġab", "ba"]
    types = [TokenType.CONTROL] * len(control) + [TokenType.USER_DEFINED] + [TokenType.NORMAL] * len(plain)
    usual = {"model": "gpt2", "pre": "smollm", "merges": ["a b", "1 2", "Ġ ab"], "token_type": types}
    return keys(**usual | {"tokens": [*control, "<think>", *plain]} | given)


def tokenizer(metadata):
    return Tokenizer.from_str(text_assets(metadata, "m").tokenizer_json)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "1 2 Ġab <think> b a <s>"),
        ({"pre": "llama-bpe"}, "<s> 12 Ġab <think> ba <s>"),
        ({"pre": "llama-bpe", "add_bos_token": False}, "12 Ġab <think> ba <s>"),
        ({"add_eos_token": True}, "1 2 Ġab <think> b a <s> <e>"),
    ],
)
def test_the_pre_tokenizer_decides_splits_whole_words_and_bos(given, expected):
    built = tokenizer(byte_level("<s>", "<e>", bos_token_id=0, eos_token_id=1, **given))
    encoded = built.encode("12 ab<think>ba<s>")
    assert encoded.tokens == expected.split()
    assert built.decode(encoded.ids) == "12 ab<think>ba"


def test_every_split_is_a_valid_expression_that_splits():
    for name, rule in PRE_TOKENIZERS.items():
        splitter = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(s), "isolated") for s in rule.splits])
        assert [piece for piece, _ in splitter.pre_tokenize_str("one two")] == ["one", " two"], name


@pytest.mark.parametrize(("prefix", "expected"), [(None, "<s> ▁ a bc"), (False, "<s> a bc")])
def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(prefix, expected):
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc"]
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 2, *[TokenType.NORMAL] * 6]
    scores = [0.0] * 9 + [-2.0, -1.0]
    built = tokenizer(
        keys(model="llama", tokens=tokens, token_type=types, scores=scores, add_space_prefix=prefix)
    )
    encoded = built.encode("abc é")
    assert encoded.tokens == [*expected.split(), "▁", "<0xC3>", "<0xA9>"]
    assert built.decode(encoded.ids) == "abc é"


@pytest.mark.parametrize(
    ("control", "given", "expected"),
    [
        (["<a>", "<b>", "<c>", "<d>"], {"eos_token_id": 2, "eot_token_id": 0, "eom_token_id": 1}, (2, 0, 1)),
        (["<|im_start|>", "<|im_end|>", "<|endoftext|>"], {"eos_token_id": 2}, (2, 1)),
        (["<|end|>", "<|endoftext|>"], {"eos_token_id": 1 << 31}, (0, 1)),
        (["<|end|>", "<|return|>", "<|call|>"], {"eos_token_id": 1}, (1, 2)),
        (["</s>", "<turn|>", "<|tool_response>"], {"pre": "unheard-of"}, (1, 2)),
    ],
)
def test_ends_are_declared_or_known_by_their_spelling(control, given, expected):
    assert end_ids(byte_level(*control, **given), "m") == expected


def test_the_template_for_tools_is_kept_beside_the_default():
    templates = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "with tools"}
    text = text_assets(byte_level("<e>", eos_token_id=0) | templates, "m")
    template = Template(text.chat_template, trim_blocks=True)
    assert (template.render(), template.render(tools=[1])) == ("plain", "with tools")
    assert (text.special_tokens, text.eos_id) == ({"eos_token": "<e>"}, 0)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"pre": "unheard-of"}, "unknown pre-tokenizer, 'unheard-of'"),
        ({"pre": None}, "does not name its pre-tokenizer"),
        ({"model": "rwkv"}, "unknown kind, 'rwkv'"),
        ({"merges": ["x yz"]}, "does not load"),
        ({"tokens": ["a", "a"]}, "listed twice"),
        ({"token_type": [1]}, "does not load"),
        ({"add_bos_token": True}, "does not load"),
    ],
)
def test_a_tokenizer_that_is_unknown_or_damaged_is_refused(given, cause):
    with pytest.raises(SpeccError, match=f"^m .*{cause}.*--tokenizer"):
        text_assets(byte_level(**given), "m")


def test_a_file_may_have_no_vocabulary():
    assert text_assets({}, "m") is text_assets(keys(model="no_vocab"), "m") is None
    assert end_ids({}, "m") == ()


@pytest.mark.skipif(not VOCABULARIES.is_dir(), reason="llama.cpp's vocabularies are not here")
@pytest.mark.parametrize(
    "name",
    in_tiers(
        ["starcoder", "llama-spm", "deepseek-coder", "qwen35", "llama-bpe", "gemma-4"],
        quick=["starcoder"],
        slow=["llama-spm", "qwen35"],
    ),
)
def test_a_real_vocabulary_gives_the_ids_of_llama_cpp(name, tmp_path):
    packed, texts, ids = (
        (VOCABULARIES / f"ggml-vocab-{name}.gguf.{kind}").read_bytes() for kind in ("gz", "inp", "out")
    )
    (path := tmp_path / "vocabulary.gguf").write_bytes(gzip.decompress(packed))
    cases = list(zip(texts.decode().split("\n__ggml_vocab_test__\n"), ids.splitlines(), strict=False))
    built = Tokenizer.from_str(load_named_tokenizer(path).tokenizer_json)
    assert len(cases) > 40
    for text, line in cases:
        expected = [int(each) for each in line.split()]
        assert built.encode(text, add_special_tokens=False).ids == expected, text
        assert built.decode(expected) == text
