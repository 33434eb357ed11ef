"""The host's time for a round at a GPU's batch sizes. A tiny model stands in, whose time is left out."""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import torch
import transformers
from report import print_table, spread

import specc
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.overlapped import OverlappedEngine
from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import Executor, Extent, Rounds
from specc.runtime.speculation.costs import Costs

ROUNDS, WARM_UP, VOCABULARY, MOST_DRAFTS = 40, 15, 64, 15
DRAFTS = {"plain": (0, False), "chains of 3": (3, False), "auto, with trees": (None, True)}
# Milliseconds by rows, roughly an H100's for 8B parameters. They only decide how many drafts are verified.
COSTS = Costs({0: {1: 6.7, 256: 7.5, 2048: 50.0}})


class Round(NamedTuple):
    waited: float
    beside: float
    rows: float


class StandIn:
    """For a GPU's executor and its profiler. `hidden` is the time of all that a GPU would not wait for."""

    clock = staticmethod(lambda: 0.0)

    def __init__(self, executor: Executor) -> None:
        self._executor, self.close, self.hidden, self.beside = executor, executor.close, 0.0, 0.0

    def run(self, schedule: Sequence[str], extent: Extent, rounds: int = 1) -> tuple[float, float]:
        return self.run_beside(schedule, extent, None, lambda: None)

    def run_beside(
        self, schedule: Sequence[str], extent: Extent, masks: object, meanwhile: Callable[[], None]
    ) -> tuple[float, float]:
        began = time.thread_time()
        self._executor.run(schedule, extent)
        ran = time.thread_time()
        meanwhile()
        self.hidden, self.beside = time.thread_time() - began, time.thread_time() - ran
        return 0.0, 0.0

    def costs(self, *_: object) -> Costs:
        return COSTS

    def discard(self) -> None:
        """The costs stay as they are."""


def timed(engine: Engine, device: StandIn, sequences: int, kind: str, is_steady: bool) -> list[Round]:
    """Unless the batch is steady, answers have 400 tokens on average, and each that ends is replaced."""
    chooser, (drafts, tree), rounds = random.Random(0), DRAFTS[kind], []
    for _ in range(WARM_UP + ROUNDS):
        for _ in range(sequences - len(engine.running) - len(engine.waiting)):
            prompt = chooser.choices(range(VOCABULARY), k=chooser.randint(16, 48))
            length = 1900 if is_steady else chooser.randint(1, 800)
            engine.submit(Request(prompt, length, end_ids=(VOCABULARY,), draft_tokens=drafts, tree=tree))
        began = time.thread_time()
        blocks = engine.step()
        waited, rows = time.thread_time() - began - device.hidden, sum(each.scored for each in blocks)
        rounds.append(Round(1e3 * waited, 1e3 * device.beside, rows / len(blocks)))
    return rounds[WARM_UP:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 32, 128])
    parser.add_argument("--steady", action="store_true", help="no request ends, and none arrives")
    parser.add_argument("--turns", type=int, default=15)
    given = parser.parse_args()
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model("llama", num_attention_heads=1, **sizes)
    torch.manual_seed(0)
    target = transformers.AutoModelForCausalLM.from_config(config)
    limits = {"max_sequences": max(given.sequences), "max_batch_tokens": 2048, "context": 2048}
    with specc.compile(target, max_draft_tokens=MOST_DRAFTS, **limits) as model:
        own = model._engine.rounds
        rounds = Rounds(own.plan, own.memory, device := StandIn(own.executor))
        cases = list(product(given.sequences, DRAFTS))
        runs = {each: list[Round]() for each in product(cases, (Engine, OverlappedEngine))}
        for case, make in [*runs] * given.turns:
            runs[case, make] += timed(make(rounds, device, 1), device, *case, given.steady)
    table = []
    for case in cases:
        waits = ([each.waited for each in runs[case, make]] for make in (Engine, OverlappedEngine))
        _, beside, rows = map(statistics.median, zip(*runs[case, OverlappedEngine], strict=True))
        table.append(
            [*case, *(spread(statistics.quantiles(x, n=10)) for x in waits), f"{beside:.2f}", f"{rows:.1f}"]
        )
    header = ["Without overlap, ms", "The GPU waits, ms", "Beside its round, ms", "Rows a sequence"]
    print_table(["Sequences", "Drafts", *header], table)


if __name__ == "__main__":
    main()
