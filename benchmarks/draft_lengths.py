"""`auto` against every fixed length, and trees against chains of as many rows, on one artifact."""

import argparse
from pathlib import Path

from report import print_table
from turns import Timed, engines, race, rate

import specc
from specc.runtime.engine.request import Request, SamplingParams
from specc.tools.prompts import read_prompts


def tokens_per_round(runs: list[Timed]) -> float:
    return sum(each.decoded for each in runs) / sum(len(each.request.verifications) for each in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--chains", type=int, nargs="*", default=[1, 2, 3, 5, 7])
    parser.add_argument("--trees", type=int, nargs="*", default=[3, 7, 15])
    arguments = parser.parse_args()
    fixed = {f"chain of {count}": (count, False) for count in arguments.chains}
    fixed |= {f"tree of {count}": (count, True) for count in arguments.trees}
    shapes = {"plain": (0, False), "auto": (None, True), "auto, no tree": (None, False), **fixed}
    model = specc.load(arguments.artifact)  # its prefix cache saves waiting, and prefill is not timed
    entries, ends = read_prompts(arguments.prompts)[: arguments.limit], model.artifact.metadata.end_ids

    field, results = engines(model, shapes), {name: list[Timed]() for name in shapes}
    for seed, entry in enumerate(entries):
        job = (
            model.encode(entry.prompt),
            arguments.max_tokens,
            SamplingParams(arguments.temperature, seed=seed),
        )
        requests = {
            name: Request(*job, end_ids=tuple(ends), draft_tokens=drafts, tree=tree)
            for name, (drafts, tree) in shapes.items()
        }
        for name, run in race(field, requests).items():
            results[name].append(run)

    categories = list(dict.fromkeys(each.category for each in entries))

    def speed_up(name: str, category: str | None) -> float:
        chosen = [i for i, each in enumerate(entries) if category in (None, each.category)]
        return rate([results[name][i] for i in chosen]) / rate([results["plain"][i] for i in chosen])

    columns = [None, *categories]
    rows = [
        [name, f"{tokens_per_round(results[name]):.2f}", *(f"{speed_up(name, each):.2f}" for each in columns)]
        for name in list(shapes)[1:]
    ]
    if fixed:
        best = (speed_up("auto", each) / max(speed_up(name, each) for name in fixed) for each in columns)
        rows.append(["auto over the best of those", "", *(f"{each:.2f}" for each in best)])
    ids = {name: [each.request.token_ids for each in runs] for name, runs in results.items()}
    same = all(each == ids["plain"] for each in ids.values())
    print(f"Plain decoding: {rate(results['plain']):.1f} tokens/s. All ids equal its own: {same}.\n")
    print_table(["", "Tokens a round", "Speed-up", *categories], rows)


if __name__ == "__main__":
    main()
