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
from specc.runtime.text.parsing import MARKERS

WORDS = (
    *(*MARKERS, "<s>", "</s>", "tiny", "auto", "none", "required", "developer", "json_object", "number"),
    *("#", "#/$defs/a", "(a|b)*", "{99}", "(?=a)", "\\b", "x-guidance", "add_generation_prompt", "self"),
)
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
    bodies = [
        {"prompt": "Hi", "n": 2, "logprobs": 2, "stop": ["a", "é"], "model": "tiny", **sampling, **penalties},
        {"prompt": [[1, 2], [3]], "echo": True, "min_tokens": 2, "ignore_eos": True, **stream},
        {"prompt": ["a", "b"], "draft_tokens": 2, "tree": True, "response_format": {"type": "json_object"}},
        {"messages": [hello], "logprobs": True, "top_logprobs": 2, "stop": "a", **stream},
        {"messages": [hello], "max_tokens": 24, "parse_special_tokens": True, **formatted},
        {"messages": [hello], "chat_template_kwargs": {"enable_thinking": True}, "max_completion_tokens": 4},
        {"messages": turns, "tools": [tool], "tool_choice": "auto", "parallel_tool_calls": False},
        {"messages": [hello], "tools": [tool], "tool_choice": tool, "max_tokens": 64, "user": "me"},
    ]
    return [
        {"server": server, "body": {"max_tokens": 4, "seed": 1} | body, **UNDAMAGED}
        for body in bodies
        for server in range(1 + ("tools" in body))
    ]


def check(case: Case, scratch: Path) -> bool:
    body, server = case["body"], choice(servers(scratch), case["server"])
    data = damaged(json.dumps(body).replace("Infinity", "1e999").encode(), case)
    status, reply = post(server, "completions" if "prompt" in body else "chat/completions", data, _PATIENCE)
    if reply is None:
        return True
    assert status == 200 or 400 <= status < 500, reply
    if is_streamed := reply.startswith(b"data: "):
        assert reply.endswith(b"data: [DONE]\n\n")
    for event in reply.split(b"\n\n")[:-2] if is_streamed else [reply]:
        answer = strict_json(event.removeprefix(b"data: "))
        if "error" in answer:
            assert answer["error"]["message"] and answer["error"]["type"] == "invalid_request_error", answer
        for each in answer.get("choices", ()):
            _check_choice(each, json.loads(data))
    return status == 200


def _check_choice(answer: dict[str, Any], body: dict[str, Any]) -> None:
    message = answer.get("message", {})
    for call in message.get("tool_calls", ()):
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

    scope = {"type": "http", "method": "POST", "path": f"/v1/{route}", "headers": [], "query_string": b""}
    asyncio.run(server.app(scope, receive, send))
    if len(sent) < 2 or sent[-1].get("more_body"):
        return 0, None
    return sent[0]["status"], b"".join(each["body"] for each in sent[1:])
