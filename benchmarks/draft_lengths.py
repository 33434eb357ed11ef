"""`auto` against every fixed length, and trees against chains of as many rows, on one artifact."""

import argparse
import random
from pathlib import Path

from report import print_table

import specc
from specc.prompts import read_prompts
from specc.runtime.result import Result


def rate(results: list[Result]) -> float:
    return sum(len(x.token_ids) - 1 for x in results) / sum(x.stats.decode_seconds for x in results)


def tokens_per_round(results: list[Result]) -> float:
    return sum(len(x.token_ids) - 1 for x in results) / sum(len(x.stats.rounds) for x in results)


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
    shapes = {"plain": (0, False), "auto": ("auto", True), "auto, chains only": ("auto", False)}
    shapes |= {f"chain of {count}": (count, False) for count in arguments.chains}
    shapes |= {f"tree of {count}": (count, True) for count in arguments.trees}
    model = specc.load(arguments.artifact)  # its prefix cache saves waiting, and prefill is not timed
    entries = read_prompts(arguments.prompts)[: arguments.limit]
    model.generate(entries[-1].prompt, max_tokens=32)

    results = {name: list[Result]() for name in shapes}
    for seed, entry in enumerate(entries):
        options = {"max_tokens": arguments.max_tokens, "temperature": arguments.temperature, "seed": seed}
        for name, (drafts, tree) in random.Random(seed).sample(list(shapes.items()), len(shapes)):
            results[name].append(model.generate(entry.prompt, draft_tokens=drafts, tree=tree, **options))

    categories = list(dict.fromkeys(each.category for each in entries))

    def speed_up(name: str, category: str | None) -> float:
        chosen = [i for i, each in enumerate(entries) if category in (None, each.category)]
        return rate([results[name][i] for i in chosen]) / rate([results["plain"][i] for i in chosen])

    columns = [None, *categories]
    rows = [
        [name, f"{tokens_per_round(results[name]):.2f}", *(f"{speed_up(name, each):.2f}" for each in columns)]
        for name in list(shapes)[1:]
    ]
    if fixed := [f"chain of {count}" for count in arguments.chains]:
        best = (speed_up("auto", each) / max(speed_up(name, each) for name in fixed) for each in columns)
        rows.append(["auto over the best chain", "", *(f"{each:.2f}" for each in best)])
    same = all(
        [x.token_ids for x in each] == [x.token_ids for x in results["plain"]] for each in results.values()
    )
    print(f"Plain decoding: {rate(results['plain']):.1f} tokens/s. All ids equal its own: {same}.\n")
    print_table(["", "Tokens a round", "Speed-up", *categories], rows)


if __name__ == "__main__":
    main()
