"""/v1/messages, through Anthropic's client."""

import json

import anthropic
import pytest
from scripted_server import ANSWER, CITIES, THOUGHT
from server_kit import HELLO

from specc.runtime.server.errors import ApiError

WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
PLAIN = {"model": "tiny", "messages": HELLO}
ASKED = PLAIN | {
    "tools": [{"name": "weather", "input_schema": WEATHER, "cache_control": {"type": "ephemeral"}}],
    "thinking": {"type": "enabled", "budget_tokens": 1024},
}


@pytest.fixture(scope="module")
def claude(agent):
    with anthropic.Anthropic(base_url=agent.url, api_key="sesame", max_retries=0) as client:
        yield client


def summary(message):
    key = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return message.stop_reason, [getattr(each, key[each.type]) for each in message.content]


def test_thinking_text_and_calls_whole_and_streamed(agent, claude):
    raw = agent.http.post("/v1/messages", json=ASKED | {"max_tokens": 500}).json()
    whole = anthropic.types.Message.model_validate(raw)
    assert summary(whole) == ("tool_use", [THOUGHT, "Looking.", *({"city": each} for each in CITIES)])
    with claude.messages.stream(**ASKED, max_tokens=500) as stream:
        text, final = "".join(stream.text_stream), stream.get_final_message()
    assert (text, summary(final), final.usage) == ("Looking.", summary(whole), whole.usage)
    assert claude.messages.count_tokens(**ASKED).input_tokens == whole.usage.input_tokens


def test_blocks_come_back_as_turns(claude):
    first = claude.messages.create(**ASKED, max_tokens=500)
    results = [
        {
            "type": "tool_result",
            "tool_use_id": x.id,
            "content": [{"type": "text", "text": "21"}],
            "is_error": y,
        }
        for x, y in zip(first.content[2:], (False, True), strict=True)
    ]
    messages = [*HELLO, {"role": "assistant", "content": first.content}]
    messages.append({"role": "user", "content": [*results, {"type": "text", "text": "Repeat"}]})
    system = [{"type": "text", "text": "Be brief."}]
    again = claude.messages.create(**ASKED | {"messages": messages}, system=system, max_tokens=999)
    calls = (json.dumps({"name": "weather", "arguments": {"city": x}}, ensure_ascii=False) for x in CITIES)
    turn = f"[think>{THOUGHT}[/think>Looking." + "".join(f"[tool_call>{each}[/tool_call>" for each in calls)
    expected = f"system:Be brief.;user:Hello;assistant:{turn};tool:21;tool:Error: 21;user:Repeat;assistant:"
    assert again.content[1].text.endswith(expected + "[think>")


@pytest.mark.parametrize(
    ("extra", "reason", "text", "stop"),
    [
        ({"stop_sequences": ["never"]}, "end_turn", ANSWER, None),
        ({"max_tokens": 5}, "max_tokens", ANSWER[:5], None),
        ({"stop_sequences": ["Enjoy", "C.", "°C."]}, "stop_sequence", "It is 21 ", "°C."),
        ({"thinking": {"type": "adaptive", "display": "omitted"}}, "end_turn", ANSWER, None),
    ],
)
def test_why_it_stopped(claude, extra, reason, text, stop):
    reply = claude.messages.create(**PLAIN | {"max_tokens": 99} | extra)
    assert (summary(reply), reply.stop_sequence) == ((reason, [text]), stop)


def test_errors_have_anthropic_s_shape_and_too_long_a_prompt_can_be_counted(claude):
    long = PLAIN | {"messages": [{"role": "user", "content": "x" * 3000}]}
    image = PLAIN | {"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}
    assert claude.messages.count_tokens(**long).input_tokens == 3000 + len("user:;assistant:")
    for client, asked, kind, named in [
        (claude, long, "invalid_request_error", "prompt is too long"),
        (claude, image, "invalid_request_error", "'image'"),
        (claude, PLAIN | {"model": "gpt"}, "not_found_error", "the model here is tiny"),
        (claude.with_options(api_key="x"), PLAIN, "authentication_error", "x-api-key"),
    ]:
        with pytest.raises(anthropic.APIStatusError, match=named) as caught:
            client.messages.create(**asked, max_tokens=9)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
def test_a_stream_that_fails_ends_with_an_error_event(path):
    name, data = ApiError("gone", status=503).end_of_stream(path).decode().split("\n", 1)
    event = json.loads(data.removeprefix("data: "))
    assert (name, event["type"], event["error"]["message"]) == ("event: error", "error", "gone")
