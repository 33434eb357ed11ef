"""Time and memory as the prompt grows, with speculation and without."""

import argparse
import resource
import statistics
from pathlib import Path

from report import print_table, ratios, spread
from turns import engines, race, rate

import specc
from specc.runtime.engine.request import Request
from specc.tools.prompts import read_prompts

DRAFT_TOKENS = {"plain": 0, "auto": None}
QUESTIONS = (
    "Summarize the text above.",
    "What is the last passage about?",
    "Write a story on another subject.",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--prompts", type=Path, required=True, help="their text is joined")
    parser.add_argument("--lengths", type=int, nargs="+", default=[800, 8000])
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args()
    model, rows = specc.load(arguments.artifact), []
    text = [token for each in read_prompts(arguments.prompts) for token in model.encode(each.prompt)]
    field = engines(model, DRAFT_TOKENS)
    for length in sorted(arguments.lengths):
        races, shift = [], len(rows)  # so that no length finds another's pages
        for question in map(model.encode, QUESTIONS):
            prompt = text[shift : shift + length - len(question)] + question
            requests = {
                name: Request(prompt, arguments.max_tokens, draft_tokens=drafts, tree=True)
                for name, drafts in DRAFT_TOKENS.items()
            }
            races.append(race(field, requests))
        rates = [[rate([each[name]]) for each in races] for name in ("auto", "plain")]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        times = f"{races[0]['plain'].prefill_seconds:.1f}", f"{1e3 / statistics.median(rates[1]):.1f}"
        rows.append([length, *times, spread(ratios(*rates)), f"{peak:.0f}"])
    print_table(["Prompt", "Prefill, s", "A plain token, ms", "Speed-up", "Peak memory, MiB"], rows)


if __name__ == "__main__":
    main()
