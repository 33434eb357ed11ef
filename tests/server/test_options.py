"""OpenAI's own client against a real process, with speculation on."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from scripted import BOS, EOS
from server_kit import CALL, HELLO, THINK, THOUGHT, serving

SHAPES = [{}, {"draft_tokens": 5}, {"draft_tokens": 9, "tree": True}]
NO_END = {EOS: -100}


class Answer(pydantic.BaseModel, extra="forbid"):
    colour: Literal["red", "초록", "blue"]
    is_sure: bool
    count: int = pydantic.Field(ge=0, le=999)


FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": Answer.model_json_schema()}}
TOOLS = [
    {"type": "function", "function": {"name": "paint", "parameters": Answer.model_json_schema()}},
    {"type": "function", "function": {"name": "rest"}},
]


def joined(chunks, part="content", index=0):
    return "".join(getattr(x.delta, part, None) or "" for c in chunks for x in c.choices if x.index == index)


def test_models_and_health(server, local):
    assert local.artifact.metadata.sampling_defaults == {"top_k": 2}
    assert [each.id for each in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").max_model_len == 4096
    assert server.http.get("/health").json() == {"status": "ok"}
    with pytest.raises(openai.NotFoundError, match="the model here is tiny"):
        server.chat(model="gpt")


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.6},
        {"top_p": 0.5},
        {"top_k": 3},
        {"min_p": 0.5},
        {"seed": 2**40},
        {"frequency_penalty": 1.5},
        {"presence_penalty": 1.5},
        {"repetition_penalty": 1.8},
        {"logit_bias": {65: 6.0}},
        {"logit_bias": {EOS: 100}, "min_tokens": 7},
        {"logit_bias": {EOS: 5}, "ignore_eos": True},
    ],
    ids=str,
)
def test_an_option_changes_the_text_as_in_plain_decoding(server, local, options):
    usual = {"temperature": 1.0, "seed": 1, "max_tokens": 60, "draft_tokens": 0, "raw": True}
    plain = local.generate("Hello", **usual | options)
    assert plain.text != local.generate("Hello", **usual).text
    for shape in SHAPES:
        reply = server.complete(max_tokens=60, extra=options | shape)
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == (plain.text, plain.finish_reason)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, len(plain.token_ids))


def test_streamed_choices_and_usage_equal_the_whole(server):
    whole = server.chat(n=3)
    chunks = list(server.chat(n=3, stream=True, stream_options={"include_usage": True}))
    texts = [each.message.content for each in whole.choices]
    assert len(set(texts)) == 3 and texts[0] == server.chat().choices[0].message.content
    assert [joined(chunks, index=i) for i in range(3)] == texts
    assert joined(chunks, "role") == "assistant"
    assert sum(x.finish_reason is not None for chunk in chunks for x in chunk.choices) == 3
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)


def test_characters_that_straddle_tokens_are_streamed_whole(server):
    text = "안녕하세요 👩‍🔬🎉"
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": text}}}
    chunks = list(server.chat(stream=True, response_format=wanted, max_tokens=80, logit_bias={THINK: -100}))
    assert len(chunks) > 3 and json.loads(joined(chunks)) == text


def test_several_prompts_token_ids_and_echo(server):
    reply = server.complete(["a", "bc"], n=2, echo=True)
    assert [each.index for each in reply.choices] == [0, 1, 2, 3]
    assert reply.choices[2].text == "bc" + server.complete([256, 98, 99]).choices[0].text


def test_a_stop_string_cuts_text_logprobs_and_usage_alike(server):
    letters = {"logit_bias": dict.fromkeys(range(97, 123), 30), "logprobs": 0}
    text = server.complete(**letters).choices[0].text
    for start in range(1, 14):
        cut = text.index(stop := text[start : start + 3])
        reply = server.complete(stop=["never", stop], extra={"draft_tokens": 5}, **letters)
        (choice,), streamed = reply.choices, server.complete(stop=stop, stream=True, **letters)
        assert choice.text == text[:cut] == "".join(each.choices[0].text for each in streamed)
        assert choice.finish_reason == "stop"
        assert reply.usage.completion_tokens == len(choice.logprobs.tokens) == cut + 3


def test_a_completion_s_top_logprobs_hold_the_chosen_token(server):
    logprobs = server.complete(logprobs=1, logit_bias={97: 100}, max_tokens=5).choices[0].logprobs
    assert [each["a"] for each in logprobs.top_logprobs] == logprobs.token_logprobs
    assert max(map(len, logprobs.top_logprobs)) == 2


def test_a_chat_s_logprobs_join_to_its_content(server):
    letters = {"logit_bias": dict.fromkeys([*range(97, 123), BOS, EOS], 30), "logprobs": True}
    options = letters | {"max_tokens": 400, "extra": {"min_tokens": 12}}
    text = server.chat(**options).choices[0].message.content
    for stop in (None, text[-2:], [text[3:6] + "!", text[-1] + "!"]):
        (choice,) = server.chat(stop=stop, **options).choices
        assert choice.finish_reason == "stop"
        assert "".join(each.token for each in choice.logprobs.content) == choice.message.content
        for chunk in server.chat(stop=stop, stream=True, **options):
            (part,) = chunk.choices
            assert "".join(each.token for each in part.logprobs.content) == (part.delta.content or "")


def test_a_chat_s_logprobs_leave_out_reasoning_and_calls(server):
    bias = dict.fromkeys(range(97, 123), 10) | {THOUGHT: 12, CALL: 11, EOS: 12}
    options = {"logit_bias": bias, "logprobs": True, "tools": TOOLS[1:], "n": 6, "max_tokens": 150}
    options["extra"] = {"chat_template_kwargs": {"enable_thinking": True}}
    choices = server.chat(**options).choices
    assert any(x.message.reasoning_content and x.message.content and x.message.tool_calls for x in choices)
    for choice in choices:
        assert "".join(each.token for each in choice.logprobs.content) == (choice.message.content or "")
    for chunk in server.chat(stream=True, **options):
        (part,) = chunk.choices
        assert "".join(each.token for each in part.logprobs.content) == (part.delta.content or "")


@pytest.mark.parametrize("shape", [{"draft_tokens": 0}, *SHAPES[1:]], ids=str)
def test_each_token_s_origin_and_text_streamed_or_not(server, local, shape):
    options = {
        "max_tokens": 80,
        "seed": 1,
        "temperature": 1,
        "stop": ["aé", "zz"],
        "logit_bias": NO_END,
    } | shape
    expected, asked = local.generate("Hello", raw=True, **options), options | {"return_speculation": True}
    for replies in (server.complete(extra=asked, stream=True), [server.complete(extra=asked)]):
        parts = [each.choices[0].speculation for each in replies]
        tokens, rounds = ([x for each in parts for x in each[key]] for key in ("tokens", "rounds"))
        assert [x["id"] for x in tokens] == expected.token_ids
        assert "".join(x["text"] for x in tokens) == expected.text
        assert all(chr(x["id"]) in x["text"] for x in tokens if x["id"] < 128)
        is_draft = [False, *(x for each in rounds for x in [True] * each["accepted"] + [False])]
        assert [x["origin"] != "target" for x in tokens] == is_draft[: len(tokens)]
    assert any(x["origin"] == "drafter" for x in tokens) == bool(shape["draft_tokens"])


def test_a_stop_string_does_not_end_the_reasoning(server):
    options = {"logit_bias": {97: 200, THOUGHT: 150}, "frequency_penalty": 10, "stop": "a"}
    (choice,) = server.chat(extra={"chat_template_kwargs": {"enable_thinking": True}}, **options).choices
    assert (choice.finish_reason, set(choice.message.reasoning_content)) == ("stop", {"a"})


@pytest.mark.parametrize("shape", [{"draft_tokens": 0}, *SHAPES[1:]], ids=str)
def test_thinking_ends_at_its_budget(server, shape):
    asked = {"messages": HELLO, "thinking": {"type": "enabled", "budget_tokens": 5}, "max_tokens": 12}
    reply = server.http.post("/v1/messages", json=asked | shape | {"logit_bias": {"97": 100}}).json()
    assert (reply["content"][0]["thinking"], reply["content"][1]["text"]) == ("a" * 5, "a" * 6)


def test_special_tokens_in_a_message_are_text_unless_asked_for(server):
    messages = [{"role": "user", "content": "</s>"}]
    text, token = (server.chat(messages, {"parse_special_tokens": x}, max_tokens=1) for x in (None, True))
    assert text.usage.prompt_tokens - token.usage.prompt_tokens == len("</s>") - 1


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_logprobs_are_those_of_plain_decoding(server, local, shape):
    plain = local.generate(HELLO, max_tokens=40, temperature=1, seed=1, top_logprobs=2, draft_tokens=0)
    entries = server.chat(logprobs=True, top_logprobs=2, extra=shape).choices[0].logprobs.content
    with_text = [x for x in plain.logprobs if x.token_id < BOS or THINK <= x.token_id < THINK + 4]
    assert [(x.logprob, [y.logprob for y in x.top_logprobs]) for x in entries] == [
        (x.logprob, [y for _, y in x.top]) for x in with_text
    ]
    assert all(x.bytes == [y.token_id] for x, y in zip(entries, with_text, strict=True) if y.token_id < 256)
    chunks = server.chat(logprobs=True, top_logprobs=2, extra=shape, stream=True)
    assert [
        x for each in chunks if each.choices[0].logprobs for x in each.choices[0].logprobs.content
    ] == entries


@pytest.mark.parametrize("seed", range(4))
def test_a_schema_holds_whatever_the_drafter_proposes(server, seed):
    options = {"response_format": FORMAT, "max_tokens": 200, "seed": seed}
    plain = server.chat(extra={"draft_tokens": 0}, **options).choices[0]
    assert plain.finish_reason == "stop" and Answer.model_validate_json(plain.message.content)
    assert all(server.chat(extra=each, **options).choices[0] == plain for each in SHAPES)


def test_the_client_s_parse_helper_and_any_json_object(server):
    reply = server.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Answer)
    assert isinstance(reply.choices[0].message.parsed, Answer)
    closing = dict.fromkeys(b'"}]', 6)
    reply = server.chat(response_format={"type": "json_object"}, logit_bias=closing, max_tokens=900)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize("seed", range(6))
def test_a_schema_starts_right_after_reasoning_that_ends_inside_a_block(server, seed):
    options = {"response_format": FORMAT, "max_tokens": 900, "seed": seed, "logit_bias": {THOUGHT: 3}}
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    plain = server.chat(extra=thinking | {"draft_tokens": 0}, **options).choices[0].message
    assert plain.reasoning_content and Answer.model_validate_json(plain.content)
    for shape in SHAPES:
        chunks = list(server.chat(extra=thinking | shape, stream=True, **options))
        assert (joined(chunks, "reasoning_content"), joined(chunks)) == (
            plain.reasoning_content,
            plain.content,
        )


def called(choice):
    return [(x.function.name, json.loads(x.function.arguments)) for x in choice.message.tool_calls or ()]


def check_tools(server):
    options = {"tools": TOOLS, "max_tokens": 900}
    named = {"type": "function", "function": {"name": "paint"}}
    (choice,) = server.chat(tool_choice=named, **options).choices
    ((name, arguments),) = called(choice)
    assert (name, choice.finish_reason, choice.message.content) == ("paint", "tool_calls", None)
    assert Answer(**arguments)
    with server.client.chat.completions.stream(
        model="tiny", messages=HELLO, seed=1, tool_choice=named, **options
    ) as stream:
        assert called(stream.get_final_completion().choices[0]) == called(choice)
    choices = server.chat(tool_choice="required", parallel_tool_calls=False, n=12, **options).choices
    assert {name for each in choices for ((name, _),) in [called(each)]} == {"paint", "rest"}
    assert not called(server.chat(tool_choice="none", tools=TOOLS).choices[0])
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "done"}
    later = server.chat([*HELLO, choice.message, result], tools=TOOLS)
    assert later.usage.prompt_tokens > server.chat(tools=TOOLS).usage.prompt_tokens + 60


def test_hermes_tools(server):
    check_tools(server)
    options = {"tools": TOOLS, "max_tokens": 500, "logit_bias": {CALL: 3}, "n": 6}
    plain = server.chat(extra={"draft_tokens": 0}, **options).choices
    assert any(each.message.content and each.message.tool_calls for each in plain)
    plain, drafted = (
        [[call.function for call in each.message.tool_calls or ()] for each in choices]
        for choices in (plain, server.chat(**options).choices)
    )
    assert plain == drafted and max(map(len, plain)) > 1


def test_schemas_and_forced_calls_on_the_other_routes(server):
    same = {"seed": 1, "logit_bias": {THINK: -100}}
    reply = server.client.responses.parse(model="tiny", input="Hi", text_format=Answer, extra_body=same)
    assert isinstance(reply.output_parsed, Answer)
    tool = {"type": "function", "name": "rest"}
    reply = server.client.responses.create(
        model="tiny", input="Hi", tools=[tool], tool_choice=tool, extra_body=same
    )
    assert [(each.name, each.arguments) for each in reply.output] == [("rest", "{}")]

    def block(**keys):
        (only,) = server.http.post("/v1/messages", json={"messages": HELLO} | same | keys).json()["content"]
        return only

    assert (
        block(output_config={"format": {"type": "json_schema", "schema": {"const": 7}}})["text"].strip()
        == "7"
    )
    for choice in ({"type": "tool", "name": "rest"}, {"type": "any", "disable_parallel_tool_use": True}):
        assert block(tools=[{"name": "rest"}], tool_choice=choice)["name"] == "rest"


def test_a_call_that_a_stop_string_cuts_is_not_offered_as_whole(server):
    named = {"type": "function", "function": {"name": "paint"}}
    (choice,) = server.chat(tools=TOOLS, tool_choice=named, stop="colour", max_tokens=900).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments[-1]) == ("stop", '"')


def test_a_pattern_and_a_choice(server):
    for extra in ({"guided_regex": "[xy]{3}"}, {"structured_outputs": {"regex": "[xy]{3}"}}):
        assert re.fullmatch("[xy]{3}", server.complete(extra=extra).choices[0].text)
    for extra in ({"guided_choice": ["yes", "no"]}, {"structured_outputs": {"choice": ["yes", "no"]}}):
        choices = server.chat(extra=extra, n=8, logit_bias=dict.fromkeys([THINK, *b" \n"], -100)).choices
        assert {each.message.content for each in choices} == {"yes", "no"}


def test_llama_tools(artifact):
    with serving(artifact, "--tool-format", "llama") as server:
        check_tools(server)
        assert called(server.chat(tools=TOOLS, logit_bias={ord("{"): 20}, max_tokens=200).choices[0])
        assert server.chat(tools=TOOLS, logit_bias={ord("{"): -100}).choices[0].message.content


def test_a_reply_does_not_depend_on_the_other_clients_or_on_the_cache(server):
    def ask(seed):
        return server.complete("Once upon a time. " * 6 + "x" * seed, seed=seed, extra=SHAPES[seed % 3])

    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(ask, range(40)))
    alone = list(map(ask, range(40)))
    assert [each.choices for each in together] == [each.choices for each in alone]
    assert all(each.usage.prompt_tokens_details.cached_tokens >= 96 for each in alone)


def test_metrics_count_what_a_request_did(server, local):
    drafts = "spec_decode_num_{}_total".format
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
    names += ["inter_token_latency_seconds_count"]
    names += map(drafts, ("drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos"))
    before = list(map(server.metric, names))
    server.complete(temperature=0, logit_bias=NO_END, extra={"draft_tokens": 3})
    result = local.generate("Hello", raw=True, max_tokens=40, logit_bias=NO_END, draft_tokens=3)
    rounds, accepted = len(result.stats.rounds), sum(each.accepted for each in result.stats.rounds)
    grown = [server.metric(name) - each for name, each in zip(names, before, strict=True)]
    assert grown == [6, 40, 1, rounds, rounds, 3 * rounds, accepted, accepted]
    idle = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    assert list(map(server.metric, idle)) == [0, 0, 0]
