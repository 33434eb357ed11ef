"""Two replicas on a local Ray cluster."""

import ipaddress
import itertools
import json
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from server_kit import CONTEXT, HELLO, eventually, serving

from specc import SpeccError

ray = pytest.importorskip("ray")
psutil = pytest.importorskip("psutil")  # Ray bundles it


@pytest.fixture
def offline_ray(tmp_path, monkeypatch):
    """Should Ray's API server start after all, this file keeps it from asking any metadata service."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))


def test_too_little_room_for_the_replicas_is_named(monkeypatch, caplog):
    from specc.runtime.server.replicas import _check_room

    nodes = [{"Alive": is_alive, "Resources": {"CPU": 6.0, "GPU": 2.0}} for is_alive in (True, True, False)]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    monkeypatch.setattr(ray, "available_resources", lambda: {"CPU": 5.0})
    _check_room(4, {"CPU": 1, "GPU": 1}, may_grow=False)
    with pytest.raises(SpeccError, match="room for 4 of 5"):
        _check_room(5, {"CPU": 1, "GPU": 1}, may_grow=False)
    with pytest.raises(SpeccError, match="room for 2 of 3"):
        _check_room(3, {"CPU": 4, "GPU": 0}, may_grow=False)
    _check_room(2, {"CPU": 4, "GPU": 0}, may_grow=True)
    assert "room for 1 of 2" in caplog.text


def test_a_silent_replica_leaves_the_reports(monkeypatch):
    from specc.runtime.server import reports

    board, clock = reports.ReportBoard(), iter([0, 60, 61])
    monkeypatch.setattr(reports, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    board.post("lost", [])
    board.post("alive", [])
    assert list(board.recent()) == ["alive"]


def family_of(process):
    return [parent := psutil.Process(process.pid), *parent.children(recursive=True)]


def listening_addresses(process):
    ids = {each.pid for each in family_of(process)}
    sockets = [x for x in psutil.net_connections("tcp") if x.pid in ids and x.status == psutil.CONN_LISTEN]
    return [ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")) for each in sockets]


@pytest.mark.parametrize(("visible", "chosen"), [("", "1,2"), ("7,5,3", "5,3")])
def test_replicas_take_the_gpus_from_the_chosen_one_on(emulator, monkeypatch, visible, chosen):
    from specc.runtime.server.replicas import gpus_from

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    emulator.device_count.value = 3
    assert gpus_from(1, 2) == chosen
    with pytest.raises(SpeccError, match="there is no cuda:3"):
        gpus_from(2, 2)


@pytest.mark.slow
def test_prefixes_stay_together_and_a_killed_replica_loses_no_request(artifact, local, offline_ray):
    def ask(topic, turns=0):
        messages = [{"role": "user", "content": f"Topic {topic}. " * 8}]
        messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "More."}] * turns
        options = {"max_tokens": 200, "seed": topic, "temperature": 1}
        raw = server.client.completions.with_raw_response.create(
            model="tiny", prompt=local.encode(messages), **options
        )
        assert raw.parse().choices[0].text == local.generate(messages, **options).text
        raw = server.client.chat.completions.with_raw_response.create(
            model="tiny", messages=messages, **options
        )
        return int(raw.headers["x-specc-replica"].rpartition(":")[2]), raw.parse().usage

    with serving(artifact, "--replicas", "2") as server:
        homes = [ask(topic)[0] for topic in range(20)]
        assert len(set(homes)) == 2
        for topic, home in enumerate(homes):
            replica, usage = ask(topic, turns=1)
            assert replica == home and usage.prompt_tokens_details.cached_tokens >= 64
        streamed = "".join(each.choices[0].text for each in server.complete(stream=True))
        assert streamed == server.complete().choices[0].text

        addresses = listening_addresses(server.process)
        assert len(addresses) > 4 and all(each.is_loopback for each in addresses), addresses
        programs = {Path(word).name for each in family_of(server.process) for word in each.cmdline()}
        assert "gcs_server" in programs and "dashboard.py" not in programs  # which is the API server
        eventually(lambda: server.metric("request_success_total") == 82)
        with ExitStack() as streams:
            long = {"prompt": "a", "max_tokens": CONTEXT, "ignore_eos": True, "stream": True}
            for _ in range(2 * local.artifact.plan.max_sequences):  # all that Ray lets the replicas take
                streams.enter_context(server.http.stream("POST", "/v1/completions", json=long))
            assert server.http.get("/health").status_code == 200
            assert server.metric("request_success_total") == 82

        assert "<title>specc</title>" in server.http.get("/").text
        asked = {"messages": HELLO, "max_tokens": 9, "seed": 1}
        assert "event: message_stop" in server.http.post("/v1/messages", json=asked | {"stream": True}).text
        assert server.http.post("/v1/messages", json={}).json()["type"] == "error"
        usage = server.client.responses.create(model="tiny", input=HELLO, max_output_tokens=1).usage
        assert usage.input_tokens == server.http.post("/tokenize", json=asked).json()["count"]
        eventually(lambda: re.search("POST /v1/responses status=200 .* output_tokens=1 ", server.log))

        served, enough = [], threading.Event()

        def client(topic):
            while not enough.is_set():
                served.append(ask(topic)[0])

        with ThreadPoolExecutor(8) as pool:
            clients = [pool.submit(client, topic) for topic in range(8)]
            try:
                eventually(lambda: len(served) > 8 or any(each.done() for each in clients))
                os.kill(homes[0], signal.SIGKILL)
                goal = len(served) + 24
                eventually(lambda: len(served) > goal or any(each.done() for each in clients))
            finally:
                enough.set()
        assert [each.exception() for each in clients] == [None] * 8
        topics = itertools.count()  # any few of them might all hash to the survivor
        eventually(lambda: ask(next(topics))[0] not in homes)


def test_a_conversation_has_one_prefix_in_every_protocol():
    from specc.runtime.server.replicas import prefix_of

    later = [*HELLO, {"type": "function_call"}]
    bodies = [
        {"messages": [{"role": "system", "content": "Be brief."}, *HELLO]},
        {"system": "Be brief.", "messages": later},
        {"instructions": "Be brief.", "input": later},
        {"instructions": "Be brief.", "input": "Hello"},
    ]
    assert {prefix_of(json.dumps(each).encode()) for each in bodies} == {'["Be brief.", "Hello"]'}
