"""Two replicas on a local Ray cluster."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from server_kit import eventually, serving

from specc import SpeccError

pytest.importorskip("ray")


@pytest.mark.parametrize(("visible", "chosen"), [("", "1,2"), ("7,5,3", "5,3")])
def test_replicas_take_the_gpus_from_the_chosen_one_on(emulator, monkeypatch, visible, chosen):
    from specc.runtime.server.replicas import gpus_from

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    emulator.device_count.value = 3
    assert gpus_from(1, 2) == chosen
    with pytest.raises(SpeccError, match="there is no cuda:3"):
        gpus_from(2, 2)


@pytest.fixture
def offline_ray(tmp_path, monkeypatch):
    """Without this file, Ray asks the clouds' metadata services where it runs, even with usage stats off."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))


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
        eventually(lambda: {ask(topic)[0] for topic in range(4)} - set(homes))
