"""Refusing a huge request costs little."""

import asyncio
import json
from dataclasses import replace

import pytest
from scripted import byte_tokenizer
from starlette.requests import Request
from tokenizers import normalizers

from specc.runtime.options import Limits, parse_options
from specc.runtime.server import bodies
from specc.runtime.server.errors import ApiError
from specc.runtime.text.chat_template import ChatTemplate
from specc.runtime.text.prompt_encoder import PromptEncoder, PromptTooLongError
from specc.runtime.text.tokenizer import Tokenizer

LIMITS = Limits(
    vocabulary=264, context=4096, max_draft_tokens=7, max_tree_tokens=15, end_ids=(), has_tokenizer=True
)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("unit", ["word ", "x", "\n", "語"])
def test_a_huge_prompt_is_refused_from_its_start(monkeypatch, raw, unit):
    tokenizer, lengths = Tokenizer(byte_tokenizer()), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda x, **rest: (lengths.append(len(x)), encode(x, **rest))[1])
    encoder = PromptEncoder(tokenizer, ChatTemplate("{{ messages[0].content }}", {}), LIMITS)
    with pytest.raises(PromptTooLongError):
        encoder.encode(unit * 800_000, parse_options({"raw": raw}, LIMITS))
    assert 0 < sum(lengths) < 4 * LIMITS.context


def test_a_long_text_of_few_tokens_fits_to_the_last_one():
    backend, word = byte_tokenizer(), "<a-token-of-many-letters>"
    backend.add_tokens([word])
    backend.normalizer = normalizers.Replace("_", "")
    text, options = word * 4000 + "_" * 50_000, parse_options({}, LIMITS)
    assert (
        len(PromptEncoder(Tokenizer(backend), None, replace(LIMITS, context=4002)).encode(text, options))
        == 4001
    )
    with pytest.raises(PromptTooLongError, match="its 4001 tokens"):
        PromptEncoder(Tokenizer(backend), None, replace(LIMITS, context=4001)).encode(text, options)


@pytest.mark.parametrize("text", ["[{:" * 100_000, '"[' * 100, "\\", '\\"[' * 100], ids=range(4))
def test_only_brackets_outside_strings_count(text):
    def nested(depth):
        return f"[{json.dumps(text)}," + "[" * (depth - 1) + "]" * depth

    assert bodies.parse_json(nested(bodies.MAX_NESTING))[0] == text
    with pytest.raises(ApiError, match="64 deep"):
        bodies.parse_json(nested(bodies.MAX_NESTING + 1))


@pytest.mark.parametrize("context", [4096, bodies.MAX_ARRAY_LENGTH + 5])
def test_an_array_that_no_prompt_could_be_is_refused_unparsed(context, monkeypatch):
    longest = max(context, bodies.MAX_ARRAY_LENGTH)
    fitting = {"prompt": [[1] * longest] * 2, "user": "," * 2 * longest}
    assert bodies.parse_json(json.dumps(fitting), context=context) == fitting
    monkeypatch.setattr(json, "loads", None)
    with pytest.raises(ApiError, match=f"over {longest} values") as caught:
        bodies.parse_json(json.dumps({"prompt": [1] * (longest + 1)}), context=context)
    assert caught.value.code == "context_length_exceeded"


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(monkeypatch):
    monkeypatch.setattr(bodies, "_MOST_HELD_BYTES", 1 << 20)
    reader = bodies.BodyReader()

    def send(size, more_body=False):
        inbox = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": b" " * size, "more_body": more_body})
        return asyncio.ensure_future(reader.read(Request({"type": "http", "headers": []}, inbox.get), len))

    async def crowd():
        unfinished = send(1 << 20, more_body=True)
        with pytest.raises(ApiError, match="queue is full"):
            await send(1 << 19)
        assert await send(100) == 100
        unfinished.cancel()
        await asyncio.wait([unfinished])
        assert await send(1 << 20) == 1 << 20

    asyncio.run(crowd())
