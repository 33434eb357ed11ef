"""The refusals of `benchmarks/limits.py`, untimed."""

import asyncio
import sys
from pathlib import Path

import pytest
from starlette.requests import Request

from specc import SpeccError
from specc.runtime.server import bodies

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from limits import TRIALS


@pytest.mark.parametrize("trial", [each for each in TRIALS if each.refused], ids=lambda each: each.name)
def test_just_past_a_limit_is_refused_by_name(tmp_path, monkeypatch, trial):
    monkeypatch.chdir(tmp_path)
    call = trial.prepare(trial.refused)
    with pytest.raises(SpeccError, match=trial.says):
        call()


def test_a_body_that_never_arrives_is_given_up(monkeypatch):
    monkeypatch.setattr(bodies, "_SECONDS_TO_SEND", 0)
    request = Request({"type": "http", "headers": []}, asyncio.Queue().get)
    with pytest.raises(SpeccError, match="did not arrive") as refusal:
        asyncio.run(bodies.BodyReader().read(request, len))
    assert refusal.value.status == 408
