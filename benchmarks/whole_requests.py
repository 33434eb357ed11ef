"""Whole requests with `auto` against plain decoding, prefill included."""

import argparse
from pathlib import Path

from report import print_table, ratios, with_range
from turns import Timed, engines, race

import specc
from specc.runtime.engine.request import Request
from specc.tools.prompts import read_prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--prompt-tokens", type=int, nargs=2, default=(1, 10**6), metavar=("LEAST", "MOST"))
    parser.add_argument("--answer-tokens", type=int, default=64, help="the engine is not told this")
    parser.add_argument("--no-tree", action="store_true", help="so that prompt lookup hides no loss")
    given = parser.parse_args()
    model, (least, most) = specc.load(given.artifact, prefix_cache=False), given.prompt_tokens
    prompts = [model.encode(each.prompt) for each in read_prompts(given.prompts)]
    prompts = [each for each in prompts if least <= len(each) <= most][: given.limit]

    modes, ends = {"plain": 0, "auto": None}, tuple(model.artifact.metadata.end_ids)
    field, results = engines(model, modes), {name: list[Timed]() for name in modes}
    for prompt in prompts:
        requests = {
            name: Request(prompt, 512, end_ids=ends, draft_tokens=drafts, tree=not given.no_tree)
            for name, drafts in modes.items()
        }
        for name, run in race(field, requests, given.answer_tokens).items():
            results[name].append(run)

    def speed_up(*parts: str) -> str:
        plain, auto = ([sum(getattr(run, x) for x in parts) for run in results[name]] for name in modes)
        return with_range(sum(plain) / sum(auto), ratios(plain, auto))

    lengths = f"{min(map(len, prompts))} to {max(map(len, prompts))}"
    row = [len(prompts), lengths, speed_up("prefill_seconds"), speed_up("prefill_seconds", "decode_seconds")]
    print_table(["Requests", "Prompt tokens", "First token, speed over plain", "Whole request"], [row])


if __name__ == "__main__":
    main()
