"""Latent attention beside the same random model with every head's keys and values in its KV cache."""

import argparse
import random
from pathlib import Path

from random_models import latent
from report import print_table, ratios, spread

import specc

FORMS = {"latent": "default", "heads": "-cache_latent"}
CONTEXT, ANSWER = 4096, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the artifacts, which are compiled if need be")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 2048])
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    for name, passes in FORMS.items():
        if not (arguments.folder / name).exists():
            specc.compile(latent(), output=arguments.folder / name, context=CONTEXT, passes=passes).close()
    models, rows = [specc.load(arguments.folder / name, prefix_cache=True) for name in FORMS], []
    for length in arguments.lengths:
        prompt = random.Random(length).choices(range(1000), k=length)
        turns = [
            [
                each.generate(prompt, max_tokens=ANSWER, draft_tokens=0, ignore_eos=True).stats
                for each in models
            ]
            for _ in range(arguments.turns)
        ]
        ours, theirs = (each.time_to_first_token for each in turns[0])  # later turns find the prefix
        speeds = zip(*([each.tokens_per_second for each in turn] for turn in turns), strict=True)
        rows.append([length, f"{theirs / ours:.2f}", spread(ratios(*speeds))])
    print_table(["Prompt", "The latent's prefill speed over the heads'", "Its decoding speed"], rows)
    print("Bytes a token:", *(each.artifact.metadata.memory.cache_per_token for each in models))


if __name__ == "__main__":
    main()
