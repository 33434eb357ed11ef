"""/v1/responses, through OpenAI's client and its Agents SDK."""

import asyncio
import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from scripted_server import ANSWER, CITIES, THOUGHT

WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ASKED = {
    "model": "tiny",
    "input": "Weather?",
    "tools": [{"type": "function", "name": "weather", "parameters": WEATHER}],
    "reasoning": {"effort": "low", "summary": "auto"},
    "include": ["reasoning.encrypted_content"],
}


def summary(response):
    return [
        (x.type, x.status, json.loads(x.arguments) if x.type == "function_call" else x.content[0].text)
        for x in response.output
    ]


def test_reasoning_text_and_calls_whole_and_streamed(agent):
    whole = Response.model_validate(agent.http.post("/v1/responses", json=ASKED).json())
    assert summary(whole) == [
        ("reasoning", "completed", THOUGHT),
        ("message", "completed", "Looking."),
        *(("function_call", "completed", {"city": each}) for each in CITIES),
    ]
    assert (whole.status, whole.usage.output_tokens_details.reasoning_tokens) == ("completed", len(THOUGHT))
    with agent.client.responses.stream(**ASKED) as stream:
        events, final = list(stream), stream.get_final_response()
    assert (summary(final), final.usage) == (summary(whole), whole.usage)
    assert [each.sequence_number for each in events] == list(range(len(events)))
    for index, item in enumerate(final.output):
        deltas = [x.delta for x in events if x.type.endswith(".delta") and x.output_index == index]
        assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)


def test_every_event_has_the_shape_that_the_client_declares(agent):
    lines = agent.http.post("/v1/responses", json=ASKED | {"stream": True}).text.split("\n")
    shapes = {
        x.model_fields["type"].annotation.__args__[0]: x for x in ResponseStreamEvent.__origin__.__args__
    }
    for name, data in zip(lines[:-1:3], lines[1::3], strict=True):
        shapes[name.removeprefix("event: ")].model_validate_json(data.removeprefix("data: "))
    assert lines[-4] == "event: response.completed"


def test_an_answer_s_items_come_back_as_one_turn(agent):
    first = agent.client.responses.create(**ASKED)
    results = [
        {"type": "function_call_output", "call_id": x.call_id, "output": "21"} for x in first.output[2:]
    ]
    asked = {"role": "user", "content": [{"type": "input_text", "text": "Repeat"}]}
    again = ASKED | {"input": [asked, *first.output, *results], "instructions": "Be brief.", "reasoning": {}}
    calls = (json.dumps({"name": "weather", "arguments": {"city": x}}, ensure_ascii=False) for x in CITIES)
    turn = f"[think>{THOUGHT}[/think>Looking." + "".join(f"[tool_call>{each}[/tool_call>" for each in calls)
    text = agent.client.responses.create(**again).output_text
    assert text.endswith(f"system:Be brief.;user:Repeat;assistant:{turn};tool:21;tool:21;assistant:")


def test_an_answer_that_is_cut_short_is_incomplete(agent):
    reply = agent.client.responses.create(model="tiny", input="Hi", max_output_tokens=5)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert summary(reply) == [("message", "incomplete", ANSWER[:5])]


@pytest.mark.parametrize(
    ("extra", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"text": {"verbosity": "chatty"}}, "text.verbosity"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input.0"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input.0.message.content.0.type",
        ),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "banana"}}}}, "text.format"),
    ],
)
def test_what_needs_state_or_more_than_text_is_refused(agent, extra, param):
    with pytest.raises(openai.BadRequestError) as caught:
        agent.client.responses.create(model="tiny", input="Hi", extra_body=extra)
    assert caught.value.param == param


@pytest.mark.slow
def test_logprobs_are_those_of_a_chat_whole_and_streamed(server):
    asked = {"model": "tiny", "input": "Hello", "max_output_tokens": 12, "temperature": 0, "top_logprobs": 2}
    asked["include"] = ["message.output_text.logprobs"]
    expected = server.chat(max_tokens=12, temperature=0, logprobs=True, top_logprobs=2).choices[0].logprobs
    whole = Response.model_validate(server.http.post("/v1/responses", json=asked).json())
    listed = [each.model_dump() for each in whole.output[0].content[0].logprobs]
    assert listed == expected.model_dump()["content"] and len(listed[0]["top_logprobs"]) == 2
    events = list(server.client.responses.create(**asked, stream=True))
    for stage in ("delta", "done"):
        found = [x for each in events if each.type == f"response.output_text.{stage}" for x in each.logprobs]
        assert [each.model_dump() for each in found] == listed


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk_completes_a_tool_loop(agent, streamed, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # it would upload the run
    import agents

    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        """Today's temperature."""
        asked.append(city)
        return "21"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{agent.url}/v1", api_key="sesame") as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            helper = agents.Agent("Helper", instructions="Be brief.", model="tiny", tools=[weather])
            if not streamed:
                return await agents.Runner.run(helper, "Weather?")
            result = agents.Runner.run_streamed(helper, "Weather?")
            assert [each async for each in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == ANSWER and sorted(asked) == sorted(CITIES)
