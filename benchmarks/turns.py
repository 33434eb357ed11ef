"""Ways of decoding take turns a round at a time, so that the machine's drift falls on all alike."""

import copy
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import specc
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.request import Request


@dataclass
class Timed:
    request: Request
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0

    @property
    def decoded(self) -> int:
        return len(self.request.token_ids) - 1


def rate(runs: Sequence[Timed]) -> float:
    return sum(each.decoded for each in runs) / sum(each.decode_seconds for each in runs)


def engines(model: specc.Model, names: Iterable[str]) -> dict[str, Engine]:
    """They share the model's program and pages. Each learns for itself how much to draft.

    None teaches the draft table, which would tell the others their answers.
    """
    (engine := model._engine).know_costs()
    engine.freeze_table()
    return {name: copy.deepcopy(engine, {id(x): x for x in (engine.rounds, engine.state)}) for name in names}


def race(
    field: Mapping[str, Engine], requests: Mapping[str, Request], cancel_at: float = math.inf
) -> dict[str, Timed]:
    """All read their prompts, and then whichever has the fewest tokens runs the next round."""
    runs = {name: Timed(request) for name, request in requests.items()}
    for name, request in requests.items():
        field[name].submit(request)
        while not request.token_ids:
            runs[name].prefill_seconds += _timed_round(field[name])
    while going := [
        name for name, x in requests.items() if not x.finish_reason and len(x.token_ids) < cancel_at
    ]:
        name = min(going, key=lambda each: runs[each].decoded)
        runs[name].decode_seconds += _timed_round(field[name])
    for name, request in requests.items():
        field[name].cancel(request)
    return runs


def _timed_round(engine: Engine) -> float:
    began = time.perf_counter()
    engine.step()
    return time.perf_counter() - began
