"""The GPU's engine over any executor, and a grammar that needs no tokenizer."""

import numpy as np
from kit import VOCABULARY, mask, rounds_of

from specc.runtime.artifact.tables import Scored
from specc.runtime.engine.overlapped import OverlappedEngine
from specc.runtime.engine.rounds import Rounds
from specc.runtime.errors import SpeccError

A_ROUND_LATE = "draft_steps", "tree_size", "teaches"


def inputs_of(rounds, memory):
    kept = [i for i, name in enumerate(rounds.plan.columns["sequence"]) if name not in A_ROUND_LATE]
    tables = {name: memory.live(name).tolist() for name in ("tokens", "rows")}
    return tables | {
        "scored": memory.live("scored")[:, Scored.ROW].tolist(),
        "sequences": memory.live("sequences")[:, kept].tolist(),
    }


class Beside:
    """The round has overwritten the last one's results before the host does anything."""

    def __init__(self, rounds):
        self.rounds, self.run, self.seen = rounds, rounds.executor.run, None

    def run_beside(self, schedule, extent, masks, meanwhile):
        self.seen = inputs_of(self.rounds, self.rounds.memory), extent
        if masks:
            masks()
        seconds = self.run(schedule, extent)
        meanwhile()
        return seconds


def overlapped(model, monkeypatch, least=2, **options):
    monkeypatch.setattr("specc.runtime.engine.overlapped.LEAST_CARRIED", least)
    own = rounds_of(model)
    rounds = Rounds(own.plan, own.memory, Beside(own))
    rounds._inputs = own._inputs  # which knows what the tables hold
    return OverlappedEngine(rounds, **options)


class Alternating:
    """Every other token is even, and the rest are free. It fails after `most` tokens."""

    def __init__(self, most=1000, on_masks=lambda: None):
        self.count, self.most, self.on_masks = 0, most, on_masks

    def masks(self, drafts, parents):
        self.on_masks()
        if self.count >= self.most:
            raise SpeccError("out of fuel")
        even, places = mask(np.arange(VOCABULARY) % 2 == 0), [self.count]
        for parent in parents[1:]:
            places.append(places[parent] + 1)
        return {row: even for row, place in enumerate(places) if place % 2 == 0}

    def allows(self, path, token):
        return True

    def forced(self, path):
        return None

    def advance(self, tokens):
        self.count += (count := min(len(tokens), self.most - self.count))
        return count
