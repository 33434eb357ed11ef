"""Tools, options for each prompt, and asyncio, without a server."""

import asyncio

import pytest
import transformers
from format_kit import TEMPLATES
from kit import tiny
from scripted import EOS, VOCABULARY, ScriptedEngine, byte_tokenizer, ids_of, write_artifact

import specc
from specc import Model, SpeccError
from specc.runtime.artifact import open_artifact

TOOLS = [{"name": "go", "parameters": {"properties": {"to": {"type": "string"}}}}]


def model_of(folder, engine, **kind):
    return Model(open_artifact(write_artifact(folder / "model", context=4096, **kind)), engine)


def test_an_artifact_with_no_stored_format_calls_tools_and_takes_its_calls_back(tmp_path):
    text = "<mind>Hm.</mind>Off.<use name=go><arg to>\n12\n</arg></use>"
    engine, asked = ScriptedEngine([*ids_of(text), EOS]), [{"role": "user", "content": "Go."}]
    model = model_of(tmp_path, engine, template=TEMPLATES["xml"])
    result = model.generate(asked, tools=TOOLS)
    assert (result.text, result.reasoning, result.content) == (text, "Hm.", "Off.")
    assert [(each.name, each.arguments) for each in result.tool_calls] == [("go", {"to": "12"})]
    assert engine.submitted[0].grammar and result.chat_template_kwargs == {}
    answer = {"role": "assistant", "content": result.content, "tool_calls": result.tool_calls}
    ids = model.encode([*asked, answer | {"reasoning_content": result.reasoning}], tools=TOOLS)
    assert text.encode() in bytes(each for each in ids if each < 256)
    assert model.generate(asked, tools=TOOLS, max_tokens=len(text) - 14).tool_calls[0].arguments is None


@pytest.mark.slow
def test_a_compiled_model_answers_as_its_response_template_describes(tmp_path):
    calls = {"open_pattern": r"\s*<\|go>", "close": "</go>", "content": "json", "repeats": True}
    calls["transform"] = {"type": "function", "function": "{content}"}
    template = "{% for m in messages %}{{ m.content }};{% endfor %}assistant:{{ '<t>' * (ponder is true) }}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), eos_token="</s>", chat_template=template
    )
    fields = {"thinking": {"open": "<t>", "close": "</t>"}, "tool_calls": calls, "content": {}}
    tokenizer.response_template = {"start_anchor": "assistant:", "fields": fields}
    tokenizer.save_pretrained(tmp_path / "words")
    target = tiny(vocab_size=VOCABULARY, num_hidden_layers=1, max_position_embeddings=512)
    tool = {"name": "go", "parameters": {"properties": {"to": {"enum": ["up"]}}, "required": ["to"]}}
    options = {"tools": [tool], "tool_choice": {"name": "go"}, "chat_template_kwargs": {"ponder": True}}
    with specc.compile(
        target, None, tmp_path / "out", tokenizer=tmp_path / "words", backend="torch"
    ) as model:
        result = model.generate("Go.", **options, thinking_token_budget=2, logit_bias={ord("a"): 50})
    theirs = tokenizer.parse_response(result.text, prefix="assistant:<t>")
    assert (result.reasoning, result.content) == (theirs["thinking"], "") == ("aa", "")
    ours = [{"name": each.name, "arguments": each.arguments} for each in result.tool_calls]
    assert (
        ours == [x["function"] for x in theirs["tool_calls"]] == [{"name": "go", "arguments": {"to": "up"}}]
    )


def test_the_fallback_is_announced_and_a_raw_prompt_has_no_tools(tmp_path):
    model = model_of(tmp_path, ScriptedEngine())
    with pytest.warns(UserWarning, match="no format for tool calls"):
        model.generate("Go.", tools=TOOLS)
    with pytest.raises(SpeccError, match="need a chat template"):
        model.generate("Go.", tools=TOOLS, raw=True)


def test_each_prompt_of_a_batch_may_have_its_own_options(tmp_path):
    model = model_of(tmp_path, engine := ScriptedEngine())
    results = model.generate(["a", "b", "c"], max_tokens=2, per_prompt=[{}, {"max_tokens": 4}, {"stop": "e"}])
    assert [each.text for each in results] == ["He", "Hell", "H"] and engine.batch_sizes[0] == 3
    with pytest.raises(SpeccError, match="prompt 2 of 2: top_p"):
        model.generate(["a", "b"], per_prompt=[{}, {"top_p": 7}])
    with pytest.raises(SpeccError, match="for each prompt"):
        model.generate(["a", "b"], per_prompt=[{}])


def test_async_calls_share_rounds_and_cancelling_drops_a_request(tmp_path):
    model = model_of(tmp_path, engine := ScriptedEngine())

    async def main():
        endless = asyncio.create_task(model.agenerate("a", ignore_eos=True, max_tokens=4000, draft_tokens=0))
        async with model.astream("b", ignore_eos=True, max_tokens=4000, draft_tokens=0) as unread:
            while len(engine.submitted) < 2:
                await anext(unread)
            endless.cancel()
            stream = model.astream("c")
            pieces = [piece async for piece in stream]
        with pytest.raises(asyncio.CancelledError):
            await endless
        assert len(pieces) > 1 and "".join(pieces) == stream.result.content == "Hello there."
        return await model.agenerate(["d", "e"])

    assert [each.text for each in asyncio.run(main())] == ["Hello there."] * 2
    assert max(engine.batch_sizes) > 1 and not engine.live
    assert [each.finish_reason for each in engine.submitted[:2]] == [None, None]
