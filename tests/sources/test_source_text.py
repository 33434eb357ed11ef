import json
from functools import partial

import pytest
from source_kit import LFS_POINTER, assert_refused, edit_json, save_tokenizer, word_tokenizer
from tokenizers import Tokenizer, models
from torch import nn
from transformers import AutoTokenizer, GPT2Config, LlamaConfig, LlamaTokenizer

from specc import SpeccError
from specc.frontend.sources.load import load_source
from specc.frontend.sources.vocabulary import check_same_tokenizer
from specc.runtime.text.chat_template import ChatTemplate


def with_tokenizer(tokenizer):
    return load_source(nn.Identity(), tokenizer=tokenizer)


def encode(source, text):
    return Tokenizer.from_str(source.text.tokenizer_json).encode(text).ids


def test_encoding_matches_auto_tokenizer_with_its_bos(tmp_path):
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a"])}
    LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a")], add_bos_token=True).save_pretrained(tmp_path)
    source = with_tokenizer(tmp_path)
    assert encode(source, "a b</s>") == AutoTokenizer.from_pretrained(tmp_path).encode("a b</s>")
    assert encode(source, "a") == [1, 6]
    assert source.text.special_tokens == {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    assert source.end_ids == (2,)


def test_a_vocabulary_and_merges_are_converted(tmp_path):
    models.BPE({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}, [("a", "b")]).save(str(tmp_path))
    GPT2Config().save_pretrained(tmp_path)
    assert encode(with_tokenizer(tmp_path), "aba<|endoftext|>") == [2, 0, 3]


@pytest.mark.parametrize("name", ["tokenizer.json", "words.json"])
def test_a_lone_file_is_used_without_its_truncation_and_padding(tmp_path, name):
    tokenizer = word_tokenizer()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=8)
    tokenizer.save(str(tmp_path / name))
    source = with_tokenizer(tmp_path / name)
    assert (encode(source, "a b c"), source.end_ids) == ([3, 4, 5], ())


def test_chat_templates(tmp_path):
    save_tokenizer(tmp_path)
    settings = tmp_path / "tokenizer_config.json"
    assert with_tokenizer(tmp_path).text.chat_template is None
    edit_json(settings, chat_template=7)
    assert_refused(tmp_path, "chat_template that is not text", call=with_tokenizer)
    edit_json(settings, chat_template="plain")
    assert with_tokenizer(tmp_path).text.chat_template == "plain"
    edit_json(settings, chat_template=[{"name": name, "template": name} for name in ("tools", "default")])
    assert with_tokenizer(tmp_path).text.chat_template == "default"
    (tmp_path / "chat_template.jinja").write_text("from the file")
    assert with_tokenizer(tmp_path / "tokenizer.json").text.chat_template == "from the file"


def test_a_processor_s_template_is_read(tmp_path):
    save_tokenizer(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "the processor's"}))
    assert with_tokenizer(tmp_path).text.chat_template == "the processor's"


@pytest.mark.parametrize("as_files", [False, True])
@pytest.mark.parametrize(
    ("start", "end"), [("", ""), ("\n", "\n"), ("  {% set x = 1 %}", "\n\n  "), (" ", "{#- -#}\n")]
)
def test_tools_choose_the_template_as_in_transformers(tmp_path, as_files, start, end):
    save_tokenizer(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    body = "{% macro say(x) %}{{ x }}{% endmacro %}{{ say(messages[0].content) }}"
    theirs.chat_template = {name: f"{start}{name} {body}{end}" for name in ("default", "tool_use")}
    theirs.save_pretrained(tmp_path, save_jinja_files=as_files)
    ours = ChatTemplate(with_tokenizer(tmp_path).text.chat_template, {})
    messages = [{"role": "user", "content": "Hi"}]
    for tools in (None, [{"type": "function", "function": {"name": "f"}}]):
        expected = theirs.apply_chat_template(messages, tools=tools, tokenize=False)
        assert ours.render(messages, {"tools": tools}) == expected


@pytest.mark.parametrize("has_config", [True, False])
def test_a_sentencepiece_model_is_converted(tmp_path, has_config):
    sentencepiece = pytest.importorskip("sentencepiece")
    text, file = "the cat sat on the mat", tmp_path / "tokenizer.model"
    with file.open("wb") as writer:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text]),
            model_writer=writer,
            model_type="bpe",
            vocab_size=280,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    if has_config:
        LlamaConfig().save_pretrained(tmp_path)
    ours = Tokenizer.from_str(with_tokenizer(tmp_path if has_config else file).text.tokenizer_json)
    expected = sentencepiece.SentencePieceProcessor(str(file)).encode(text + " é")
    assert ours.encode(text + " é", add_special_tokens=False).ids == expected
    assert ours.decode(expected) == text + " é"


def test_a_tokenizers_remote_code_is_not_run(tmp_path):
    save_tokenizer(tmp_path)
    (tmp_path / "my.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    edit_json(
        tmp_path / "tokenizer_config.json", tokenizer_class="My", auto_map={"AutoTokenizer": ["my.My", None]}
    )
    assert encode(with_tokenizer(tmp_path), "a c") == [3, 5]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "content", "match"),
    [
        ("tokenizer.json", b'{"model"', "not a valid tokenizer.json"),
        ("tokenizer.json", LFS_POINTER, "Git LFS"),
        ("tokenizer_config.json", b"", "tokenizer_config.json is empty"),
        ("tokenizer_config.json", b'{"eos_token": 3}', "tokenizer that does not load"),
        ("tokenizer_config.json", b'{"tokenizer_class": "ByT5Tokenizer"}', "no tokenizer.json form"),
    ],
)
def test_broken_tokenizers(tmp_path, file, content, match):
    assert_refused(tmp_path, "has no tokenizer", call=with_tokenizer)
    save_tokenizer(tmp_path)
    (tmp_path / file).write_bytes(content)
    assert_refused(tmp_path, match, call=with_tokenizer)


def test_a_drafter_must_agree_on_every_shared_id(tmp_path):
    def source(words):
        word_tokenizer(words).save(str(tmp_path / "words.json"))
        return with_tokenizer(tmp_path / "words.json")

    target = source("a b c")
    for drafter in (source("a b c <pad>"), load_source(nn.Identity())):
        check_same_tokenizer(target, drafter)
        check_same_tokenizer(drafter, target)
    assert_refused(source("a c b"), "id 4 is 'c' against 'b'", call=partial(check_same_tokenizer, target))


def test_a_tokenizer_object_is_refused_with_a_way_out():
    with pytest.raises(SpeccError, match="save it, and give its folder"):
        with_tokenizer(word_tokenizer())
