"""Prefill and plain decoding of random ids, in turns with peers' `llama-bench` and with reading memory."""

import argparse
import json
import random
import shlex
import statistics
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from report import print_table, ratios, spread
from roofline import PATTERNS, bandwidth_meter

import specc
from specc.runtime.artifact import WEIGHTS_FILE
from specc.runtime.executors.machine import usable_cores

Rates = tuple[float, float]  # tokens a second, in prefill and in decoding


def ours(model: specc.Model, chooser: random.Random, prompt: int, answer: int) -> Rates:
    """As in `llama-bench`, decoding starts from an empty context."""
    ids = chooser.choices(range(model.artifact.metadata.target.vocabulary), k=prompt)
    generate = partial(model.generate, draft_tokens=0, ignore_eos=True)
    prefill_seconds = generate(ids, max_tokens=1).stats.time_to_first_token
    return prompt / prefill_seconds, answer / generate(ids[:1], max_tokens=answer + 1).stats.decode_seconds


def theirs(command: str, prompt: int, answer: int) -> Rates:
    """It warms up by itself, and its own clock is used."""
    options = f"-p {prompt} -n {answer} -t {usable_cores()} -r 1 -o json"
    output = subprocess.run(shlex.split(f"{command} {options}"), check=True, capture_output=True).stdout
    prefill, decoding = json.loads(output)
    return prefill["avg_ts"], decoding["avg_ts"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument(
        "--peer", nargs=2, action="append", default=[], metavar=("NAME", "'LLAMA_BENCH -m GGUF'")
    )
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--max-tokens", type=int, default=16)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    model = specc.load(arguments.artifact, prefix_cache=False)
    field: dict[str, Callable[[int, int], Rates]] = {"specc": partial(ours, model, random.Random(0))}
    field |= {name: partial(theirs, command) for name, command in arguments.peer}
    meter = bandwidth_meter(arguments.artifact / WEIGHTS_FILE, usable_cores())
    executor: Any = model._engine.rounds.executor
    readers = [executor.bandwidth, *(partial(meter, *pattern) for pattern in PATTERNS)]
    meter(*PATTERNS[0])  # maps the file
    field["specc"](8, 2)

    readings, runs = [], {name: list[Rates]() for name in field}
    for _ in range(arguments.turns):
        readings.append([reader() for reader in readers])
        for name, run in field.items():
            runs[name].append(run(arguments.prompt_tokens, arguments.max_tokens))

    series = {name: list(zip(*each, strict=True)) for name, each in runs.items()}
    rows = [
        [name, *(spread(x, 1) for x in each), *map(spread, map(ratios, series["specc"], each))]
        for name, each in series.items()
    ]
    print_table(["Tokens/s", "Prefill", "Decoding", "specc's prefill over it", "specc's decoding"], rows)
    read = max(zip(*readings, strict=True), key=statistics.median)  # the fastest way
    streamed = [rate * model.artifact.metadata.entries["plain"].weight_bytes for rate in series["specc"][1]]
    print(f"specc decodes at {spread(ratios(streamed, read))} of {statistics.median(read) / 1e9:.1f} GB/s.")


if __name__ == "__main__":
    main()
