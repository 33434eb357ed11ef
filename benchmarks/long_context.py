"""Time and memory as the prompt grows, with speculation and without."""

import argparse
import resource
import statistics
from pathlib import Path

from report import print_table, ratios, spread

import specc
from specc.prompts import read_prompts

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
    model.generate(text[:16], max_tokens=32)
    for length in sorted(arguments.lengths):
        plain, paced, shift = [], [], len(rows)  # so that no length finds another's pages
        for question in map(model.encode, QUESTIONS):
            prompt = text[shift : shift + length - len(question)] + question
            for runs, drafts in ((plain, 0), (paced, "auto")):
                options = {"max_tokens": arguments.max_tokens, "ignore_eos": True, "draft_tokens": drafts}
                runs.append(model.generate(prompt, **options).stats)
        rates = [[each.tokens_per_second for each in runs] for runs in (paced, plain)]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        times = f"{plain[0].time_to_first_token:.1f}", f"{1e3 / statistics.median(rates[1]):.1f}"
        rows.append([length, *times, spread(ratios(*rates)), f"{peak:.0f}"])
    print_table(["Prompt", "Prefill, s", "A plain token, ms", "Speed-up", "Peak memory, MiB"], rows)


if __name__ == "__main__":
    main()
