"""A hybrid with Qwen3.5's layer pattern beside a dense model of its size, on the CPU. The weights are random.

The two take turns. Each verification replays the last one's drafts, all accepted, which is the most work.
"""

import argparse
import statistics
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from random_models import SIZES, dense, hybrid
from report import print_table, ratios, spread
from roofline import PATTERNS, bandwidth_meter

import specc
from specc.runtime.artifact import WEIGHTS_FILE
from specc.runtime.engine.blocks import Block
from specc.runtime.engine.request import Request
from specc.runtime.executors.machine import usable_cores

PROMPT, VERIFIED, CONTEXT = 256, 8, 1024
KINDS = {"hybrid": hybrid, "dense": dense}


@dataclass
class Timed:
    """One sequence, on the first pages."""

    model: specc.Model
    position: int = 0

    def seconds(self, rows: int, scored: int) -> float:
        rounds, tokens = self.model._engine.rounds, list(range(self.position, self.position + rows))
        pages = range(rounds.plan.pages_per_sequence)
        rounds.run([Block(Request(tokens, 1), pages, self.position, tokens, scored)])
        self.position += rows
        return rounds.seconds

    def batch(self) -> float:
        """A row for each of several sequences, which share this one's pages but have slots of their own."""
        rounds, request = self.model._engine.rounds, Request([0], 1)
        pages = range(rounds.plan.pages_per_sequence)
        slots = [(number, number) for number in range(1, VERIFIED + 1)]
        rounds.run([Block(request, pages, self.position, [0], 1, slots=each) for each in slots])
        return rounds.seconds

    def prefill(self) -> float:
        self.position = 0
        return self.seconds(PROMPT, 1)

    def steady(self, rows: int) -> float:
        """A round after one of its own kind."""
        self.seconds(rows, rows)
        return self.seconds(rows, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="for the artifacts, which are compiled if they are not there"
    )
    parser.add_argument("--size", choices=SIZES, default="2b")
    parser.add_argument("--weights", default="bf16")
    parser.add_argument("--repeats", type=int, default=11, help="0 only compiles")
    parser.add_argument("--prefills", type=int, default=2)
    options = parser.parse_args()
    paths = {kind: options.folder / f"{kind}-{options.size}-{options.weights}" for kind in KINDS}
    for kind, path in paths.items():
        if not path.exists():
            model = KINDS[kind](options.size)
            specc.compile(model, output=path, weights=options.weights, context=CONTEXT).close()
    if not options.repeats:
        return

    models = {kind: Timed(specc.load(path)) for kind, path in paths.items()}
    meter = bandwidth_meter(paths["hybrid"] / WEIGHTS_FILE, usable_cores())
    executor: Any = models["hybrid"].model._engine.rounds.executor
    readers = [executor.bandwidth, *(partial(meter, *pattern) for pattern in PATTERNS)]
    readings, seconds = [], defaultdict[tuple[str, int], list[float]](list)
    batches: dict[str, list[float]] = {kind: [] for kind in models}
    for _ in range(options.prefills):
        for kind, each in models.items():
            seconds[kind, PROMPT].append(each.prefill())
    for _ in range(options.repeats):
        readings.append([reader() for reader in readers])
        for kind, each in models.items():
            for rows in (1, VERIFIED):
                seconds[kind, rows].append(each.steady(rows))
            batches[kind].append(each.batch())

    read = max(zip(*readings, strict=True), key=statistics.median)  # the fastest way
    table, verifying = [], {kind: ratios(seconds[kind, VERIFIED], seconds[kind, 1]) for kind in models}
    for kind, each in models.items():
        manifest = each.model.artifact.metadata
        streamed = [manifest.entries["plain"].weight_bytes / x for x in seconds[kind, 1]]
        speeds = [spread([rows / x for x in seconds[kind, rows]], 1) for rows in (PROMPT, 1)]
        size = f"{manifest.target.parameters / 1e9:.2f}B"
        shares = ratios(streamed, read), ratios(batches[kind], seconds[kind, 1]), verifying[kind]
        table.append([kind, size, *speeds, *map(spread, shares)])
    print(f"Random weights in {options.weights}. Memory reads at {statistics.median(read) / 1e9:.1f} GB/s.\n")
    columns = "Prefill, tokens/s", "Decoding, tokens/s", "Share of bandwidth"
    growths = (f"{VERIFIED} {each} over one" for each in ("sequences", "rows"))
    print_table(["Model", "Parameters", *columns, *growths], table)
    print(f"The hybrid's last figure over the dense model's: {spread(ratios(*verifying.values()))}")


if __name__ == "__main__":
    main()
