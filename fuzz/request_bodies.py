"""Any body gets a well-formed answer or a 4xx. The app is called directly, over a tiny model's engine."""

import asyncio
import json
import shutil
from functools import cache
from pathlib import Path
from typing import Any

from fuzz.cases import UNDAMAGED, Case, choice, damaged, strict_json
from specc.runtime.artifact import open_artifact, seal
from specc.runtime.loading import open_engine
from specc.runtime.server.app import Server, ServerOptions
from specc.runtime.text.markup import MARKERS

WORDS = (
    *(*MARKERS, "<s>", "</s>", "tiny", "auto", "none", "required", "developer", "json_object", "number"),
    *("#", "#/$defs/a", "(a|b)*", "{99}", "(?=a)", "\\b", "x-guidance", "add_generation_prompt", "self"),
    *("assistant", "function_call", "reasoning", "tool_use", "thinking", "any", "omitted", "prefix"),
)
ROUTES = (
    *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"),
    *("/v1/messages/count_tokens", "/tokenize", "/detokenize"),
)
_LAST_EVENTS = (b"data: [DONE]", b"event: message_stop", b"event: error")
_LAST_EVENTS += (b"event: response.completed", b"event: response.incomplete")
_CLIENT_FAULTS = ("invalid_request_error", "not_found_error")
_PATIENCE = 0.5  # seconds, after which the client hangs up on a long answer


def seeds(scratch: Path) -> list[Case]:
    schema = {
        "type": "object",
        "properties": {
            "a": {"$ref": "#/$defs/a"},
            "b": {
                "type": "array",
                "items": {"type": "integer", "minimum": 0, "multipleOf": 2},
                "maxItems": 2,
            },
        },
        "required": ["a"],
        "additionalProperties": False,
        "$defs": {"a": {"anyOf": [{"type": "string", "pattern": "^[ab]$"}, {"enum": [1.5, None]}]}},
    }
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    hello, call = {"role": "user", "content": "Hi"}, {"name": "f", "arguments": '{"a": "b"}'}
    turns = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief.</s>"}], "name": "me"},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": call}], "reasoning_content": "Hm"},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
    ]
    sampling = {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "logit_bias": {"97": 2.0}}
    penalties = {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.1}
    stream = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    formatted = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}
    origins = {"return_speculation": True}
    bodies = [
        {"prompt": "Hi", "n": 2, "logprobs": 2, "stop": ["a", "é"], "model": "tiny", **sampling, **penalties},
        {"prompt": "Hi", "stop": "ab", "max_tokens": 24, **origins},
        {"prompt": [[1, 2], [3]], "echo": True, "min_tokens": 2, "ignore_eos": True, **stream},
        {"prompt": ["a", "b"], "draft_tokens": 2, "tree": True, "response_format": {"type": "json_object"}},
        {"messages": [hello], "logprobs": True, "top_logprobs": 2, "stop": "a", **stream, **origins},
        {"messages": [hello], "max_tokens": 24, "parse_special_tokens": True, **formatted},
        {"messages": [hello], "chat_template_kwargs": {"enable_thinking": True}, "max_completion_tokens": 4},
        {"messages": turns, "tools": [tool], "tool_choice": "auto", "parallel_tool_calls": False},
        {"messages": [hello], "tools": [tool], "tool_choice": tool, "max_tokens": 64, "user": "me"},
    ]
    routed = [(int("messages" in each), {"max_tokens": 4, "seed": 1} | each) for each in bodies]
    routed += [(2, {"max_output_tokens": 48, "seed": 1} | each) for each in _responses(schema)]
    routed += [
        (route, {"max_tokens": 48, "seed": 1} | each) for each in _messages(schema) for route in (3, 4)
    ]
    routed += [(5, {"prompt": "Hi", "add_special_tokens": False}), (5, {"messages": turns, "tools": [tool]})]
    return [
        {"server": server, "route": route, "body": body, **UNDAMAGED}
        for route, body in [*routed, (6, {"tokens": [97, 257]})]
        for server in range(1 + ("tools" in body))
    ]


def _responses(schema: dict[str, Any]) -> list[dict[str, Any]]:
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "message", "role": "assistant", "content": "Wait."},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"a": "b"}'},
        {"type": "function_call_output", "call_id": "1", "output": "2"},
    ]
    tool = {"type": "function", "name": "f", "parameters": schema}
    return [
        {"input": "Hi", "instructions": "Be brief.", "reasoning": {"effort": "low"}, "stream": True},
        {"input": "Hi", "text": {"format": {"type": "json_schema", "schema": schema}}, "metadata": {"a": 1}},
        {"input": items, "tools": [tool], "tool_choice": tool, "stream": True},
    ]


def _messages(schema: dict[str, Any]) -> list[dict[str, Any]]:
    hello, text = {"role": "user", "content": "Hi"}, [{"type": "text", "text": "Be brief."}]
    said = [{"type": "thinking", "thinking": "Hm"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]
    told = [{"type": "tool_result", "tool_use_id": "1", "content": text, "is_error": True}, *text]
    turns = [hello, {"role": "assistant", "content": said}, {"role": "user", "content": told}]
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 9}, "stream": True}
    return [
        {"messages": [hello], "system": text, "stop_sequences": ["a", "é"], **thinking},
        {"messages": [hello], "output_config": {"format": {"type": "json_schema", "schema": schema}}},
        {"messages": turns, "tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "any"}},
    ]


def check(case: Case, scratch: Path) -> bool:
    body, server = case["body"], choice(servers(scratch), case["server"])
    data = damaged(json.dumps(body).replace("Infinity", "1e999").encode(), case)
    status, reply = post(server, choice(ROUTES, case["route"]), data, _PATIENCE)
    if reply is None:
        return True
    assert status == 200 or 400 <= status < 500, reply
    objects = [reply]
    if not reply.startswith(b"{"):
        assert reply.endswith(b"\n\n") and reply.split(b"\n\n")[-2].startswith(_LAST_EVENTS)
        objects = [x.removeprefix(b"data: ") for x in reply.split(b"\n") if x.startswith(b"data: {")]
    for answer in map(strict_json, objects):
        if answer.get("error"):
            assert answer["error"]["message"] and answer["error"]["type"] in _CLIENT_FAULTS, answer
        for each in answer.get("choices", ()):
            _check_choice(each, json.loads(data))
    return status == 200


def _check_choice(answer: dict[str, Any], body: dict[str, Any]) -> None:
    message = answer.get("message", {})
    for call in message.get("tool_calls", ())[: -1 if answer["finish_reason"] == "length" else None]:
        assert isinstance(strict_json(call["function"]["arguments"]), dict)
    wants_json = (body.get("response_format") or {}).get("type", "text") != "text"
    if message and wants_json and answer["finish_reason"] == "stop" and not body.get("stop"):
        strict_json(message["content"])


@cache
def servers(scratch: Path) -> list[Server]:
    """The first has a template that knows tools, and the second one that does not."""
    from server_kit import write_artifact

    first = open_artifact(write_artifact(scratch / "tiny"))
    shutil.copytree(first.path, other := scratch / "other")
    (other / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content + ';' }}{% endfor %}")
    seal(other, first.metadata)
    return [
        Server(each, open_engine(each, threads=1, cache_gb=0.01), ServerOptions("tiny", tool_format=calls))
        for each, calls in [(first, "hermes"), (open_artifact(other), "llama")]
    ]


def post(server: Server, route: str, body: bytes, patience: float) -> tuple[int, bytes | None]:
    """The status and the reply, which is None if the client gave up first."""
    inbox, sent = [{"type": "http.request", "body": body}], list[dict[str, Any]]()

    async def receive() -> dict[str, Any]:
        return inbox.pop() if inbox else await asyncio.sleep(patience, {"type": "http.disconnect"})

    async def send(message: dict[str, Any]) -> None:
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": route, "headers": [], "query_string": b""}
    asyncio.run(server.app(scope, receive, send))
    if len(sent) < 2 or sent[-1].get("more_body"):
        return 0, None
    return sent[0]["status"], b"".join(each["body"] for each in sent[1:])
