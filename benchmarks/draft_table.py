"""`auto` with the draft table against `auto` without it, and plain decoding, on one warmed artifact.

    specc warm ARTIFACT --prompts OTHER_PROMPTS.jsonl
    python benchmarks/draft_table.py ARTIFACT --prompts PROMPTS.jsonl

Without the table, `ngram` also takes its own steps, as in artifacts that have none.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from draft_lengths import tokens_per_round
from report import print_table
from turns import Timed, engines, race, rate

import specc
from specc.runtime.engine.request import Request, SamplingParams
from specc.tools.prompts import read_prompts

PLAIN, WITHOUT, WITH = "plain", "without", "with"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--draft-tokens", type=int, help="trees of this size, instead of auto")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--frozen", action="store_true", help="as with --no-prefix-cache: it learns no more")
    parser.add_argument("--plain", action="store_true", help="time plain decoding too")
    given = parser.parse_args()
    model, entries = specc.load(given.artifact, given.threads), read_prompts(given.prompts)[: given.limit]
    field = engines(model, [*[PLAIN] * given.plain, WITHOUT, WITH])
    old, field[WITH]._policy.teaches = field[WITHOUT]._policy, not given.frozen
    old._calibration.odds |= {"table_beside_odds": 0.0, "table_alone_odds": 0.0}
    old._drafter = replace(old._drafter, is_lookup=False)

    results = {name: list[Timed]() for name in field}
    for seed, entry in enumerate(entries):
        job = model.encode(entry.prompt), given.max_tokens, SamplingParams(given.temperature, seed=seed)
        ends = tuple(model.artifact.metadata.end_ids)
        requests = {
            name: Request(*job, ends, draft_tokens=0 if name == PLAIN else given.draft_tokens, tree=True)
            for name in field
        }
        for name, run in race(field, requests).items():
            results[name].append(run)
        if any(each.token_ids != requests[WITH].token_ids for each in requests.values()):
            raise SystemExit(f"the answers to {entry.origin} differ")

    rows = []
    for category in ("all", *dict.fromkeys(each.category for each in entries)):
        chosen = [i for i, each in enumerate(entries) if category in ("all", each.category)]
        runs = {name: [results[name][i] for i in chosen] for name in field}
        old_rounds, new_rounds = tokens_per_round(runs[WITHOUT]), tokens_per_round(runs[WITH])
        figures = old_rounds, new_rounds, new_rounds / old_rounds, rate(runs[WITH]) / rate(runs[WITHOUT])
        rows.append([category, *(f"{x:.2f}" for x in figures), *(f"{rate(x):.0f}" for x in runs.values())])
    header = ["", "Tokens a round without", "With", "Ratio", "Ratio of speeds"]
    print_table([*header, *(f"Tokens/s {name}" for name in field)], rows)


if __name__ == "__main__":
    main()
