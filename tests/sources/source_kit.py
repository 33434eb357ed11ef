"""Tiny models and checks shared by the tests of `specc.frontend.sources`."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from specc.frontend.sources.load import load_source
from specc.runtime.errors import SpeccError

IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2]])
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def tiny_model(family="llama", **overrides):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 64, "bos_token_id": 1, "eos_token_id": 2}
    if family != "gpt2":
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
    config = transformers.AutoConfig.for_model(family, **sizes | overrides)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def word_tokenizer(words="a b c"):
    vocabulary = {word: index for index, word in enumerate(["<unk>", "<s>", "</s>", *words.split()])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def save_tokenizer(folder, words="a b c", **options):
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer(words), bos_token="<s>", eos_token="</s>", **options
    ).save_pretrained(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_logits(source, model, atol=0.0):
    with torch.no_grad():
        torch.testing.assert_close(source.model(IDS), model(input_ids=IDS).logits, atol=atol, rtol=0)


def assert_refused(model, match, call=load_source, **options):
    with pytest.raises(SpeccError, match=match) as caught:
        call(model, **options)
    message = str(caught.value)
    assert "\n" not in message and "; " in message, message


class TouchesOnLoad:
    """Unpickling it creates a marker file, which shows that code ran."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)
