"""What any route accepts, who may call it, and what is logged."""

import json
import re

import openai
import pytest
from scripted import BOS, EOS
from scripted_server import ANSWER, THOUGHT
from server_kit import HELLO, eventually

from specc import SpeccError
from specc.frontend.sources.config import declared_sampling
from specc.runtime.server.origins import _is_own, checked_origins
from specc.runtime.server.protocols.chat import Chat
from specc.runtime.server.protocols.completions import Completion
from specc.runtime.server.protocols.messages import MessagesBody
from specc.runtime.server.protocols.responses import ResponsesBody
from specc.runtime.server.schema import _ASK_NOTHING, UnknownKeys

CHAT = "/v1/chat/completions"


def said(agent, text, **extra):
    reply = agent.chat([{"role": "user", "content": text}], extra, max_tokens=None)
    return reply.choices[0].message.content


def test_keys_that_ask_for_nothing_change_nothing(agent):
    part = {"type": "text", "text": "Repeat", "cache_control": {"type": "ephemeral"}}
    empty = {"role": "assistant", "content": None, "provider_specific_fields": {"a": 1}, "refusal": None}
    extra = {"metadata": {"a": "b"}, "service_tier": "auto", "store": True, "prompt_cache_key": "k"}
    extra |= {"modalities": ["text"], "best_of": 1, "stream_options": {"include_usage": True}, "stop": ""}
    reply = agent.chat([{"role": "user", "content": [part]}, empty, *HELLO], extra, max_tokens=99)
    assert reply.choices[0].message.content == "user:Repeat;assistant:;user:Hello;assistant:"


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({}, {"temperature": 0.6, "top_k": 20, "top_p": 1.0}),
        ({"temperature": 1, "top_k": -1}, {"temperature": 1.0, "top_k": 0}),
        ({"top_k": 40.0, "max_tokens": 999.0}, {"top_k": 40, "max_tokens": 999}),
        ({"top_p": 0}, {"top_k": 1}),
        ({"max_tokens": -1}, {"max_tokens": 2048 - len("user:Settings;assistant:")}),
    ],
)
def test_the_model_s_defaults_and_ordinary_spellings_reach_the_engine(agent, extra, expected):
    assert json.loads(said(agent, "Settings", **extra)).items() >= expected.items()


def test_a_key_that_one_route_honours_is_ignored_by_no_other():
    bodies = Chat, Completion, ResponsesBody, MessagesBody
    honoured = {key for each in bodies for key in each.model_fields} - _ASK_NOTHING
    assert [honoured - {*each.model_fields, *each.REFUSED} for each in bodies] == [set()] * 4


def test_the_generation_config_gives_only_numbers():
    config = {"temperature": 0.6, "top_k": None, "top_p": "high", "min_p": float("nan"), "max_length": 9}
    assert declared_sampling(config) == {"temperature": 0.6}
    assert declared_sampling(config | {"do_sample": False}) == {"temperature": 0.0}


def test_an_unknown_key_is_logged_once_and_a_request_without_its_text(agent):
    for _ in range(2):
        assert said(agent, "a secret", temprature=0, draft_tokens=4) == ANSWER
    agent.http.post("/nowhere%0A")
    eventually(lambda: "POST /nowhere%0A status=404" in agent.log)
    assert agent.log.count("'temprature'") == 1 and "secret" not in agent.log
    figures = "prompt_tokens=24 cached_tokens=0 output_tokens=21 ttft=[0-9.]+ tokens_per_round=5.00"
    assert len(re.findall(f"POST {CHAT} status=200 seconds=[0-9.]+ {figures}\n", agent.log)) == 2


def test_unknown_keys_cannot_flood_the_log(caplog):
    UnknownKeys().note({f"{number}\n{'x' * 999}" for number in range(999)})
    assert len(caplog.records) == 256 == caplog.text.count("\n") and "x" * 99 not in caplog.text


def test_several_names(agent):
    assert [each.id for each in agent.client.models.list()] == ["tiny", "other"]
    assert [agent.chat(model=each).model for each in ("tiny", "other")] == ["tiny", "other"]


def test_stop_token_ids_and_reasoning_effort(agent):
    assert said(agent, "Hi", stop_token_ids=[ord(".")]) == ANSWER.partition(".")[0]
    assert said(agent, "Repeat", reasoning_effort="none") == "effort:noneuser:Repeat;assistant:"
    assert agent.chat(reasoning_effort="low").choices[0].message.reasoning_content == THOUGHT


def test_verbosity_is_asked_for_where_the_template_has_no_place_for_it(agent):
    assert said(agent, "Repeat", verbosity="medium") == "user:Repeat;assistant:"
    assert said(agent, "Repeat", verbosity="low") == "system:Keep your answers short.;user:Repeat;assistant:"
    reply = agent.client.responses.create(
        model="tiny", instructions="Be kind.", input="Repeat", text={"verbosity": "high"}
    )
    assert reply.output_text.startswith("system:Be kind.Give full and detailed answers.;user")


def test_a_last_assistant_message_is_continued(agent):
    messages = [{"role": "user", "content": "Repeat"}, {"role": "assistant", "content": "It is"}]
    reply = agent.chat(messages, {"continue_final_message": True, "add_generation_prompt": False})
    blocks = agent.http.post("/v1/messages", json={"messages": messages}).json()["content"]
    assert reply.choices[0].message.content == blocks[0]["text"] == "user:Repeat;assistant:It is"


def test_tokenize_and_detokenize(agent):
    def tokens(**body):
        reply = agent.http.post("/tokenize", json=body).json()
        assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 2048)
        return reply["tokens"]

    assert tokens(prompt="é") == [BOS, *"é".encode()] and tokens(prompt="", add_special_tokens=False) == []
    assert len(tokens(messages=HELLO)) == agent.chat().usage.prompt_tokens
    long = tokens(messages=[{"role": "user", "content": "x" * 3000}], add_generation_prompt=False)
    assert long == [*b"user:", *b"x" * 3000, EOS]
    assert agent.http.post("/detokenize", json={"tokens": long[-3:]}).json() == {"prompt": "xx</s>"}
    assert agent.http.post("/detokenize", json={"tokens": [-1]}).status_code == 400
    assert agent.http.post("/tokenize", json={}, headers={"Authorization": ""}).status_code == 401


def test_only_named_origins_and_the_server_s_own_may_call_it(agent):
    def asked(origin):
        headers = {"Origin": origin, "Content-Type": "text/plain"}  # which needs no preflight
        reply = agent.http.post(CHAT, content=json.dumps({"messages": HELLO}), headers=headers)
        return reply.status_code, reply.headers.get("access-control-allow-origin")

    assert asked("https://app.example") == (200, "https://app.example") and asked(agent.url) == (200, None)
    assert {asked(each) for each in ("https://other.example", "null", "http://127.0.0.1:1")} == {(403, None)}
    preflight = {
        "Origin": "https://app.example",
        "Access-Control-Request-Method": "POST",
        "Authorization": "",
    }
    reply = agent.http.options(CHAT, headers=preflight | {"Access-Control-Request-Headers": "x-api-key"})
    assert (reply.status_code, reply.headers["access-control-allow-headers"]) == (200, "x-api-key")
    with pytest.raises(openai.PermissionDeniedError, match="--cors-origin"):
        agent.chat(extra_headers={"Origin": "https://other.example"})


@pytest.mark.parametrize("host", ["localhost:8000", "10.0.0.5:8000", "[::1]:8000", "rebound.example:8000"])
def test_without_a_key_a_host_s_name_is_not_trusted(host):
    assert _is_own(f"http://{host}", host, has_key=True)
    assert _is_own(f"http://{host}", host, has_key=False) == ("rebound" not in host)


@pytest.mark.parametrize("origin", ["localhost:3000", "https://*.example", "https://app.example/chat", ""])
def test_what_no_browser_would_send_as_an_origin_is_refused(origin):
    with pytest.raises(SpeccError, match="must look like"):
        checked_origins(["*", origin])
