"""What drafting costs at Qwen3-4B's sizes, by block length. The weights are random, so this is cost alone."""

import argparse
import json
import os
import random
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from programs import random_drafter, write_programs
from report import print_table, ratios, spread
from roofline import CACHED, PATTERNS, bandwidth_meter

from specc.compiler.backends import toolchain
from specc.compiler.compilation import SharedWork
from specc.compiler.pipeline import build_program
from specc.compiler.settings import Settings
from specc.frontend.sources.config import read_config
from specc.frontend.sources.load import load_source
from specc.frontend.sources.stand_ins import stand_in_model
from specc.runtime.artifact import WEIGHTS_FILE
from specc.runtime.artifact.plan import plan_from_json
from specc.runtime.artifact.records import to_json
from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import Block
from specc.runtime.executors.machine import usable_cores
from specc.runtime.loading import open_rounds

LENGTHS = (2, 4, 6, 8, 12, 16)
BACKBONE = "DSpark without its serial head"


def drafter_configs(folder: Path) -> dict[str, dict[str, Any]]:
    dflash, dspark, eagle3 = (
        read_config(folder / f"{name}_qwen3_4b") for name in ("dflash", "dspark", "eagle3")
    )
    dspark |= {"block_size": max(LENGTHS)}
    return {
        "DFlash": dflash | {"block_size": max(LENGTHS) + 1},
        "DSpark": dspark,
        BACKBONE: dspark | {"markov_rank": 0, "enable_confidence_head": False},
        # No config of a released P-EAGLE is at hand: this is EAGLE-3's, four layers deep.
        "P-EAGLE": eagle3 | {"architectures": None, "ptd_token_id": 151669, "num_hidden_layers": 4},
        "EAGLE-3": eagle3,
    }


def build(configs: Path, folder: Path) -> None:
    source = load_source(stand_in_model(configs / "qwen3_4b"))
    settings = Settings(weights="bf16", draft_weights="bf16", context=1024, max_draft_tokens=max(LENGTHS))
    shared = SharedWork()
    programs = {
        name: build_program(source, random_drafter(name, values), settings, shared)
        for name, values in drafter_configs(configs).items()
    }
    plans = write_programs(programs, toolchain(Settings()).lower, folder)
    os.sync()
    (folder / "plans.json").write_text(to_json(plans))


def plot(seconds: dict[tuple[str, int], list[float]], names: list[str], path: Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for name in names:
        low, middle, high = zip(
            *(statistics.quantiles([1e3 * x for x in seconds[name, n]]) for n in LENGTHS), strict=True
        )
        (line,) = axes.plot(LENGTHS, middle, "--" if name == BACKBONE else "-", marker="o", label=name)
        axes.fill_between(LENGTHS, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    title = "Drafting at Qwen3-4B's sizes (random weights: cost only)"
    axes.set(
        title=title,
        xlabel="Tokens drafted",
        ylabel="Milliseconds: median and quartiles",
        ylim=0,
        xticks=LENGTHS,
    )
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, help="holds qwen3_4b and {dflash,dspark,eagle3}_qwen3_4b")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="for 10 GB of programs, and the plot"
    )
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()
    folder = arguments.output
    if not (folder / "plans.json").exists():
        build(arguments.configs, folder)
    plans = json.loads((folder / "plans.json").read_text())
    engines = {name: open_rounds(folder / name, plan_from_json(plan)) for name, plan in plans.items()}
    prompt, pages = list(range(CACHED)), range(10)
    request = Request(prompt, max_tokens=100)
    for rounds in engines.values():
        rounds.run([Block(request, pages, 0, prompt, scored=1, draft_steps=max(LENGTHS))])

    seconds: dict[tuple[str, int], list[float]] = defaultdict(list)
    for _ in range(arguments.repeats):
        for name, rounds in engines.items():
            for length in random.sample(LENGTHS, len(LENGTHS)):  # the first after a switch is slower
                rounds.run([Block(request, pages, CACHED, [1], scored=1, draft_steps=length)])
                seconds[name, length].append(rounds.drafting_seconds)
    rows = [
        [
            name,
            *(f"{1e3 * statistics.median(seconds[name, n]):.0f}" for n in LENGTHS),
            spread(ratios(seconds[name, 8], seconds[name, 2])),
        ]
        for name in engines
    ]
    print_table(["Milliseconds to draft", *map(str, LENGTHS), "8 over 2"], rows)
    plot(seconds, list(engines), folder / "drafting_cost.png")

    meter, whole, floors = bandwidth_meter(folder / WEIGHTS_FILE, usable_cores()), [], defaultdict(list)
    meter(*PATTERNS[0])
    for _ in range(arguments.repeats):
        engines["DFlash"].run([Block(request, pages, CACHED, prompt[:8], scored=8, draft_steps=7)])
        whole.append(engines["DFlash"].seconds)
        for pattern in PATTERNS:
            floors[pattern].append(plans["DFlash"]["weight_bytes"]["round"] / meter(*pattern))
    floor = min(floors.values(), key=statistics.median)
    times = [spread([1e3 * each for each in series], 0) for series in (whole, floor)]
    print_table(
        ["A DFlash round of 8 rows, ms", "Reading its weights, ms", "Ratio"],
        [[*times, spread(ratios(whole, floor))]],
    )


if __name__ == "__main__":
    main()
