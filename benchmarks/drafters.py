"""Drafters for one target on real text, beside plain decoding and n-gram lookup, taking turns by prompt."""

import argparse
import itertools
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from report import print_table, ratios, spread

import specc
from specc.tools.prompts import read_prompts

PLAIN = "plain"


@dataclass(frozen=True)
class Run:
    category: str
    token_ids: list[int]
    seconds: float
    drafting_seconds: list[float]  # of each round after the prefill

    @property
    def decoded(self) -> int:
        return len(self.token_ids) - 1


def compiled(target: str, drafter: str, folder: Path) -> specc.Model:
    path = folder / f"{Path(drafter).name}.specc"
    model = specc.load(path) if path.exists() else specc.compile(target, draft=drafter, output=path)
    model._engine.freeze_table()
    return model


def timed(model: specc.Model, entry: Any, **options: Any) -> Run:
    rounds, drafting = model._engine.rounds, []

    def run(blocks: Any) -> Any:
        outcomes = type(rounds).run(rounds, blocks)
        if blocks[0].request.token_ids:
            drafting.append(rounds.drafting_seconds)
        return outcomes

    rounds.run = run
    result = model.generate(entry.prompt, **options)
    return Run(entry.category, result.token_ids, result.stats.decode_seconds, drafting)


def rate(runs: Sequence[Run]) -> float:
    return sum(each.decoded for each in runs) / sum(each.seconds for each in runs)


def tokens_per_round(runs: Sequence[Run]) -> float:
    return sum(each.decoded for each in runs) / sum(len(each.drafting_seconds) for each in runs)


def drafting_milliseconds(runs: Sequence[Run]) -> float:
    return 1e3 * statistics.median(seconds for each in runs for seconds in each.drafting_seconds)


def print_tables(runs: dict[str, list[Run]]) -> None:
    plain, drafters = runs[PLAIN], {name: each for name, each in runs.items() if name != PLAIN}
    print(f"Plain decoding: {rate(plain):.1f} tokens/s.\n")
    rows = [
        [
            name,
            f"{tokens_per_round(own):.2f}",
            f"{drafting_milliseconds(own):.1f}",
            f"{rate(own) / rate(plain):.2f}",
            spread(ratios([x.seconds for x in plain], [x.seconds for x in own])),
            f"{sum(x.token_ids == y.token_ids for x, y in zip(own, plain, strict=True))} of {len(own)}",
        ]
        for name, own in drafters.items()
    ]
    print_table(["", "Tokens a round", "Drafting, ms", "Speed-up", "By prompt", "Same ids"], rows)

    def cell(own: list[Run], category: str) -> str:
        ours, base = ([each for each in side if each.category == category] for side in (own, plain))
        return f"{tokens_per_round(ours):.2f}, {rate(ours) / rate(base):.2f}"

    categories = list(dict.fromkeys(each.category for each in plain))
    rows = [[name, *(cell(own, each) for each in categories)] for name, own in drafters.items()]
    print_table(["Tokens a round, speed-up", *categories], rows)


def plot(runs: dict[str, list[Run]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, names = Figure(figsize=(10, 3), layout="constrained"), [each for each in runs if each != PLAIN]
    measures = {
        "Tokens a round": tokens_per_round,
        "Drafting, ms a round": drafting_milliseconds,
        "Speed-up over plain decoding": lambda own: rate(own) / rate(runs[PLAIN]),
    }
    for axes, (title, measure) in zip(figure.subplots(1, 3, sharey=True), measures.items(), strict=True):
        axes.bar_label(
            axes.barh(names[::-1], [measure(runs[name]) for name in names[::-1]]), fmt="%.2f", padding=2
        )
        axes.set(title=title, xmargin=0.15)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("drafters", nargs="+")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("-o", "--output", type=Path, required=True, help="for the artifacts, and the plots")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--draft-tokens", nargs="+", default=["auto"], help="numbers, or auto")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.0, 0.7])
    arguments = parser.parse_args()
    entries = read_prompts(arguments.prompts)[: arguments.limit]
    models = {
        Path(each).name: compiled(arguments.target, each, arguments.output)
        for each in ("ngram", *arguments.drafters)
    }
    # N-gram lookup is always at its best, so that it is a fair rival. With `auto` it joins every tree too.
    contenders = {PLAIN: (models["ngram"], 0), "ngram, auto": (models.pop("ngram"), "auto")}
    for name, length in itertools.product(models, arguments.draft_tokens):
        contenders[f"{name}, {length}"] = models[name], length if length == "auto" else int(length)
    for model, drafts in contenders.values():
        model.generate(entries[-1].prompt, max_tokens=64, draft_tokens=drafts)

    for temperature in arguments.temperatures:
        runs = {name: list[Run]() for name in contenders}
        for seed, entry in enumerate(entries):
            options = {"max_tokens": arguments.max_tokens, "temperature": temperature, "seed": seed}
            names = random.Random(seed).sample(list(contenders), len(contenders))
            turn = {
                name: timed(contenders[name][0], entry, draft_tokens=contenders[name][1], **options)
                for name in names
            }
            for name in turn if turn[PLAIN].decoded else ():
                runs[name].append(turn[name])
        print(f"Temperature {temperature}\n")
        print_tables(runs)
        plot(runs, arguments.output / f"drafters_{temperature}.png")


if __name__ == "__main__":
    main()
