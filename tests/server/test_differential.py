"""Seeded random requests get the same answer from the server with speculation on and off."""

import json
import random
import string
from concurrent.futures import ThreadPoolExecutor

import pytest
from scripted import EOS
from server_kit import CALL, CONTEXT, THINK, THOUGHT, serving, write_artifact
from tiers import in_tiers

NAN = ord("~")  # the target's embedding of it
SPECULATION = [{"draft_tokens": 5}, {"draft_tokens": 7, "tree": True}, {"draft_tokens": "auto"}]
WORD = {"type": "string", "maxLength": 5}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


SCHEMAS = [
    record(name=WORD, age={"enum": [1, 22]}),
    {"type": "array", "items": WORD, "maxItems": 3},
    # llguidance compiles these, and fails when the text reaches the second property.
    record(a=WORD, b={"$ref": "#/$defs/loop"}) | {"$defs": {"loop": {"$ref": "#/$defs/loop"}}},
    record(a=WORD, b={"type": "string", "pattern": "^" + "a?b?" * 1000 + "$"}),
]


@pytest.fixture(scope="module")
def spoiled(tmp_path_factory):
    with serving(write_artifact(tmp_path_factory.mktemp("spoiled") / "tiny", NAN)) as running:
        yield running


def random_request(draw):
    def sometimes(chance, **options):
        return options if draw.random() < chance else {}

    favoured = {NAN: [0, 0, 3], EOS: [0, 3], THINK: [0, 5], THOUGHT: [5], CALL: [0, 5]}
    body = {
        "seed": draw.randrange(2**32),
        "temperature": draw.choice([0, 0.7, 1, 1]),
        "max_tokens": draw.choice([draw.randint(1, 25), 70]),
        "stream": draw.random() < 0.5,
        "logit_bias": {str(token): draw.choice(among) for token, among in favoured.items()},
        **sometimes(0.3, top_k=30, top_p=0.9),
        **sometimes(0.3, frequency_penalty=0.5, repetition_penalty=1.2),
        **sometimes(0.3, stop=draw.sample([*'abcdefgh,"', '", "b', '": '], 4)),
    }
    text, kind = (
        "".join(draw.choices("abc ", k=draw.randint(1, 50))),
        draw.choice(["free", "schema", "tools"]),
    )
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
    if kind == "free":
        body |= sometimes(0.3, min_tokens=min(body["max_tokens"], 9)) or sometimes(0.3, ignore_eos=True)
        body |= sometimes(0.3, ignore_eos=True, stop=draw.sample(string.ascii_letters, 12))
    elif kind == "schema":
        wanted = {"name": "answer", "schema": draw.choice(SCHEMAS)}
        body["response_format"] = {"type": "json_schema", "json_schema": wanted}
    else:
        function = {"name": "f", "parameters": draw.choice([SCHEMAS[0], SCHEMAS[2]])}
        body["tools"] = [{"type": "function", "function": function}]
        body |= {
            "tool_choice": draw.choice(["auto", "required"]),
            "parallel_tool_calls": False,
            "max_tokens": 90,
        }
    if kind != "tools" and draw.random() < 0.4:
        return body | {"prompt": text} | sometimes(0.3, logprobs=2)
    body |= sometimes(0.4, chat_template_kwargs={"enable_thinking": True}) | sometimes(0.2, logprobs=True)
    return body | {"messages": [{"role": "user", "content": text}]}


def at_the_context_s_end(draw):
    prompt = [97] * (CONTEXT - draw.randint(1, 12))
    return {"prompt": prompt, "seed": 1, "max_tokens": 20, "ignore_eos": True, "logit_bias": {str(NAN): -100}}


def answer(server, body):
    """All that a client learns, but for ids, times and where the chunks were cut."""
    response = server.http.post("/v1/completions" if "prompt" in body else "/v1/chat/completions", json=body)
    events = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")]
    found = {
        "status": response.status_code,
        "error": None,
        "finish_reason": None,
        "calls": [],
        "logprobs": [],
    }
    found |= dict.fromkeys(("text", "content", "reasoning"), "")
    for part in map(json.loads, events or [response.text]):
        found["error"] = part.get("error", {}).get("message")
        found["tokens"] = (part.get("usage") or {}).get("completion_tokens")
        for choice in part.get("choices", []):
            message, logprobs = (
                choice.get("message") or choice.get("delta") or choice,
                choice["logprobs"] or {},
            )
            for key in ("text", "content", "reasoning"):
                found[key] += message.get(key) or ""
            for call in (each["function"] for each in message.get("tool_calls", [])):
                found["calls"] += [[call["name"], ""]] if call.get("name") else []
                found["calls"][-1][1] += call.get("arguments", "")
            found["logprobs"] += logprobs.get("content") or logprobs.get("token_logprobs") or []
            found["finish_reason"] = choice["finish_reason"]
    return found


def ending(body, found):
    if found["error"]:
        return next((x for x in ("not finite", "be followed") if x in found["error"]), found["error"])
    if found["finish_reason"] == "length":
        return "max_tokens" if found["tokens"] == body["max_tokens"] else "context"
    if found["finish_reason"] == "stop" and body.get("stop"):
        return "stop string" if body.get("ignore_eos") else "EOS or stop string"
    return "EOS" if found["finish_reason"] == "stop" else found["finish_reason"]


@pytest.mark.parametrize(("seed", "count"), in_tiers([(0, 40), (1, 120)]))
def test_speculation_changes_no_answer(spoiled, seed, count):
    draw, seen = random.Random(seed), set()
    bodies = [random_request(draw) for _ in range(count)] + [at_the_context_s_end(draw) for _ in range(3)]
    asked = [body | each for body in bodies for each in ({"draft_tokens": 0}, draw.choice(SPECULATION))]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda body: answer(spoiled, body), asked))
    for body, plain, speculated in zip(asked[1::2], answers[::2], answers[1::2], strict=True):
        assert speculated == plain, body
        seen |= {ending(body, plain), *["reasoning"] * bool(plain["reasoning"])}
    stops = {"EOS", "stop string", "max_tokens", "context", "tool_calls"}
    assert seen - {"EOS or stop string"} == stops | {"reasoning", "not finite", "be followed"}
    assert spoiled.metric("spec_decode_num_accepted_tokens_total") > count
