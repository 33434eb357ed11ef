"""Refusals, limits, clients that misbehave, and stopping."""

import asyncio
import json
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from server_kit import CONTEXT, HELLO, eventually, serving

from specc.runtime.artifact import open_artifact
from specc.runtime.errors import SpeccError
from specc.runtime.loading import open_engine
from specc.runtime.server.app import Server, ServerOptions
from specc.runtime.server.bodies import MAX_BODY_BYTES
from specc.runtime.text.detokenizer import Detokenizer
from specc.runtime.text.grammar import Constraint, Vocabulary

LONG = {"prompt": "a", "max_tokens": CONTEXT, "ignore_eos": True, "n": 16}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}}


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"audio": {"voice": "alloy"}}, "audio"),
        ({"best_of": 2}, "best_of"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"max_output_tokens": 5}, "max_output_tokens"),
        ({"messages": [{"role": "assistant", "content": "", "prefix": True}]}, "messages.0.prefix"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "several constraints"),
        ({"n": 17}, "n"),
        ({"n": "2"}, "n"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": 3}, "max_completion_tokens"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"stop": [3]}, "stop"),
        ({"draft_tokens": 99}, "draft_tokens"),
        ({"top_k": 1.5}, "top_k"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "no content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content"),
        ({"messages": [{"role": "user", "content": "x" * CONTEXT}]}, "too long"),
        (schema({"type": "banana"}), "cannot be enforced"),
        (schema({"$ref": "#/$defs/missing"}), "cannot be enforced"),
        (schema({"enum": list(range(30000))}), "128 KiB"),
        (schema({}) | {"ignore_eos": True}, "ignore_eos"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_done_is_refused_by_name(server, extra, named):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat(extra=extra)
    assert named in caught.value.body["message"] and caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b"", 400, "not JSON"),
        (b"[]", 400, "object"),
        (b"\xff\xfe\xfd", 400, "not JSON"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "NaN"),
        (b'{"prompt": "\\ud800"}', 400, "Unicode"),
        (b'{"prompt": [{"role": "user", "content": "a"}]}', 400, "as a chat"),
        (b'{"prompt": []}', 400, "prompt"),
        (b'{"prompt": {"a": 1}}', 400, "prompt"),
        (json.dumps({"prompt": ["a"] * 129}).encode(), 400, "128"),
        (b"[" * 65 + b"]" * 65, 400, "64 deep"),
        (b"[" * 100_000, 400, "64 deep"),
        (b'{"prompt": [' + b"[]," * 1_300_000 + b"[]]}", 400, "brackets and keys"),
        (b'{"prompt": [' + b"1," * 600_000 + b"1]}", 400, "262144 values"),
        (json.dumps({"prompt": "word " * 800_000}).encode(), 400, "too long"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "4 MiB"),
        ([b" " * MAX_BODY_BYTES, b" "], 413, "4 MiB"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_malformed_body(server, body, status, named):
    reply = server.http.post("/v1/completions", content=body)
    assert reply.status_code == status and named in reply.json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it(server, encoding):
    body = json.dumps({"prompt": "é", "seed": 1, "max_tokens": 40, "suffix": None}, ensure_ascii=False)
    reply = server.http.post("/v1/completions", content=body.encode(encoding)).json()
    assert reply["choices"][0]["text"] == server.complete("é").choices[0].text


def test_an_unknown_route_has_the_same_shape(server):
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        server.client.embeddings.create(model="tiny", input="a")


def sent_and_never_read(server, body):
    connection, data = socket.socket(), json.dumps(body).encode()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
    )
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_pages(server, stream):
    before, logged = server.metric("generation_tokens_total"), server.log.count("status=499")
    with sent_and_never_read(server, LONG | {"stream": stream}):
        eventually(lambda: server.metric("num_requests_running") == 16)
    eventually(lambda: server.metric("kv_cache_usage_perc") == 0)
    assert server.metric("generation_tokens_total") - before < 15 * CONTEXT
    eventually(lambda: server.log.count("status=499") > logged)


def test_a_client_that_does_not_read_holds_up_nobody(server):
    expected, before = server.chat().choices, server.metric("generation_tokens_total")
    with sent_and_never_read(server, LONG | {"stream": True, "logprobs": 20, "max_tokens": 800}):
        eventually(lambda: server.metric("generation_tokens_total") - before == 16 * 800)
        assert server.chat().choices == expected


def test_the_key_a_full_queue_and_a_small_cache(artifact, server):
    flags = "--api-key", "sesame", "--max-queue", "0", "--name", "mine"
    with serving(artifact, *flags, "--cache-gb", "0.002", key="sesame") as guarded:
        for path in ("/v1/models", "/metrics"):
            assert guarded.http.get(path, headers={"Authorization": "Bearer ses"}).status_code == 401
        assert guarded.http.get("/health", headers={"Authorization": ""}).status_code == 200
        with pytest.raises(openai.AuthenticationError):
            guarded.client.with_options(api_key="x").chat.completions.create(model="mine", messages=HELLO)

        crowd = {"n": 16, "max_tokens": 500, "extra": {"ignore_eos": True}}
        assert guarded.complete(model="mine", **crowd).choices == server.complete(**crowd).choices
        assert guarded.metric("num_preemptions_total") > 0

        full = LONG | {"prompt": ["a", "b"], "stream": True}
        with guarded.http.stream("POST", "/v1/completions", json=full), pytest.raises(openai.RateLimitError):
            guarded.chat(model="mine")


def test_sigterm_lets_open_requests_end_and_no_compiler_is_loaded(artifact):
    absent = "import sys; sys.modules.update(torch=None, tvm=None, transformers=None, ray=None)"
    start = "-c", f"{absent}; from specc.cli import main; sys.exit(main())"
    with serving(artifact, start=start) as server:
        stream = server.endless(n=2)
        next(stream)
        server.process.terminate()
        assert [x.finish_reason for each in stream for x in each.choices if x.finish_reason] == ["length"] * 2
        assert server.process.wait() == 0


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ([], "choose another --host or --port"),
        (["--api-key", ""], "empty"),
        (["--tool-format", "x"], "hermes"),
    ],
)
def test_a_server_that_cannot_start_says_why(artifact, server, flags, named):
    command = [sys.executable, "-m", "specc", "serve", artifact, "--port", server.url.rpartition(":")[2]]
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert done.returncode and named in done.stderr and "Traceback" not in done.stderr


@pytest.fixture
def inside(artifact):
    """An engine, and a way to ask its server with no socket between."""
    engine = open_engine(opened := open_artifact(artifact), 1)
    server = Server(opened, engine, ServerOptions())

    async def ask(body, on_chunk=lambda inbox: None, method="POST", path="/v1/completions"):
        inbox, sent = asyncio.Queue(), []
        inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

        async def send(message):
            sent.append(message)
            on_chunk(inbox)

        scope = {
            "type": "http",
            "method": method,
            "path": path,
            "headers": [],
            "query_string": b"",
        }
        await server.app(scope, inbox.get, send)
        return sent[0]["status"], b"".join(each["body"] for each in sent[1:])

    yield engine, ask
    server.scheduler.close()
    engine.close()


def test_at_most_one_round_follows_a_disconnect(inside, monkeypatch):
    (engine, ask), rounds, gate = inside, [], threading.Event()
    run = engine.rounds.run
    monkeypatch.setattr(engine.rounds, "run", lambda blocks: (rounds.append(1), gate.wait(), run(blocks))[2])

    def leave(inbox):
        eventually(lambda: rounds)
        inbox.put_nowait({"type": "http.disconnect"})

    asyncio.run(ask(LONG | {"stream": True}, leave))
    gate.set()
    eventually(lambda: engine.state.free_positions == engine.state.max_positions)
    assert len(rounds) == 1


def test_a_stop_string_is_found_off_the_engine_s_thread_and_frees_the_pages(inside, monkeypatch):
    (engine, ask), threads, push = inside, set(), Detokenizer.push
    monkeypatch.setattr(Detokenizer, "push", lambda *x: threads.add(threading.current_thread()) or push(*x))
    reply = json.loads(asyncio.run(ask(LONG | {"logit_bias": {"97": 100}, "stop": "aaa"}))[1])
    assert reply["usage"]["completion_tokens"] == 16 * 3
    eventually(lambda: engine.state.free_positions == engine.state.max_positions)
    assert engine.totals.generated_tokens < 8 * CONTEXT
    assert "specc engine" not in {each.name for each in threads} and threading.current_thread() in threads


def test_slow_schemas_hold_up_no_request_that_has_none(inside, monkeypatch):
    (_, ask), gate = inside, threading.Event()

    def compile_slowly(*_):
        gate.wait()
        raise SpeccError("too costly")

    async def together():
        slow = asyncio.gather(*(ask({"prompt": "a", **schema({})}) for _ in range(50)))
        try:
            await asyncio.sleep(0.1)
            assert (await asyncio.wait_for(ask({"prompt": "a"}), 30))[0] == 200
        finally:
            gate.set()
        assert {status for status, _ in await slow} == {400}

    monkeypatch.setattr(Vocabulary, "matchers", compile_slowly)
    asyncio.run(together())


def fail_once(owner, name):
    def fail(*_):
        delattr(owner, name)
        raise ZeroDivisionError

    setattr(owner, name, fail)


def test_a_request_that_fails_harms_no_other(inside, monkeypatch):
    (engine, ask), body = inside, {"prompt": "a", "max_tokens": 300, "ignore_eos": True, "seed": 1}

    def fail(*_):
        raise SpeccError("the schema could not be followed")

    async def together():
        return await asyncio.gather(ask(body), ask({"prompt": "b", **schema({})}))

    monkeypatch.setattr(Constraint, "masks", fail)
    (_, good), (status, bad) = asyncio.run(together())
    assert status == 400 and b"could not be followed" in bad
    for owner, name in ((engine.rounds, "run"), (engine, "submit"), (engine, "_commit")):
        fail_once(owner, name)
        assert asyncio.run(ask(body))[0] == 500
    with monkeypatch.context() as patch:
        patch.setattr("specc.runtime.engine.generation.Generation.read", lambda *_: 1 / 0)
        assert asyncio.run(ask(body))[0] == 500
    assert json.loads(good)["choices"] == json.loads(asyncio.run(ask(body))[1])["choices"]
    assert engine.state.free_positions == engine.state.max_positions


def test_a_failure_leaves_the_answers_of_running_requests_alone(inside):
    (engine, ask), body = inside, {"prompt": "a", "max_tokens": 600, "ignore_eos": True, "seed": 1}

    async def together():
        first = asyncio.ensure_future(ask(body))
        while not engine.totals.generated_tokens:
            await asyncio.sleep(0.001)
        fail_once(engine, "submit")
        assert (await ask(body))[0] == 500
        return await first

    during, after = (json.loads(asyncio.run(each)[1])["choices"] for each in (together(), ask(body)))
    assert during == after


def test_an_engine_that_cannot_recover_fails_every_request_and_its_health(inside, monkeypatch):
    engine, ask = inside
    monkeypatch.setattr(engine.rounds, "run", lambda _: 1 / 0)

    async def crowd():
        return await asyncio.gather(*(ask(LONG) for _ in range(4)))

    assert {status for status, _ in asyncio.run(crowd())} <= {500, 503}
    assert asyncio.run(ask(LONG))[0] in (500, 503)
    eventually(lambda: asyncio.run(ask({}, method="GET", path="/health"))[0] == 503)
    assert asyncio.run(ask(LONG))[0] == 503


@pytest.mark.slow
def test_overwritten_files_end_the_server_with_a_message(artifact, tmp_path):
    mapped = "import sys, specc.runtime.executors.cpu as cpu; cpu._MOST_COPIED_BYTES = 0"
    start = "-c", f"{mapped}; from specc.cli import main; sys.exit(main())"
    copy = shutil.copytree(artifact, tmp_path / "tiny")
    with serving(copy, start=start, status=1) as server:
        expected = server.complete().choices
        (copy / "kernels.so").write_bytes(b"")
        assert server.complete().choices == expected
        (copy / "weights.bin").write_bytes(b"")
        with pytest.raises(openai.InternalServerError):
            server.complete()
        server.process.wait(60)
    assert "weights.bin was overwritten" in server.log.partition("the engine has stopped")[2]


@pytest.mark.slow
def test_requests_that_outlast_the_drain_get_the_protocols_error(artifact):
    body = LONG | {"prompt": ["a"] * 4}
    with serving(artifact, "--drain-seconds", "0") as server, ThreadPoolExecutor(1) as pool:
        whole = pool.submit(server.http.post, "/v1/completions", json=body)
        eventually(lambda: server.metric("num_requests_running"))
        with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as stream:
            server.process.terminate()
            *_, error, done = filter(None, stream.iter_lines())
        assert (whole.result().status_code, done) == (503, "data: [DONE]")
        assert json.loads(error.removeprefix("data: ")) == whole.result().json()
        server.process.wait(60)
