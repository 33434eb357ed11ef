"""Artifacts of one target against the first of them, as when they differ in the drafter's precision."""

import argparse
from pathlib import Path

from report import print_table, ratios, with_range
from turns import Timed, engines, race, rate

import specc
from specc.runtime.engine.request import Request
from specc.tools.prompts import read_prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifacts", nargs="+")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args()
    models = {name: specc.load(name) for name in arguments.artifacts}
    field = {name: engines(model, [name])[name] for name, model in models.items()}
    first, results = models[arguments.artifacts[0]], {name: list[Timed]() for name in models}
    options = {"end_ids": tuple(first.artifact.metadata.end_ids), "draft_tokens": None, "tree": True}
    for entry in read_prompts(arguments.prompts)[: arguments.limit]:
        requests = {
            name: Request(first.encode(entry.prompt), arguments.max_tokens, **options) for name in models
        }
        for name, run in race(field, requests).items():
            results[name].append(run)
    base, rows = results[arguments.artifacts[0]], []
    for name, runs in results.items():
        each = ratios(*([rate([run]) for run in side if run.decoded] for side in (runs, base)))
        rows.append([name, f"{rate(runs):.1f}", with_range(rate(runs) / rate(base), each)])
    print_table(["", "Tokens/s", "Over the first"], rows)


if __name__ == "__main__":
    main()
