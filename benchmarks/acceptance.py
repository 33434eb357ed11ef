"""Acceptance by position: an artifact on a run's held-out prompts, beside that run's own validation."""

import argparse
import json
from pathlib import Path

from report import print_table

import specc
from specc.training.validation import ValidationRound, acceptance, tokens_per_round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("drafter", type=Path, help="the folder that specc train wrote, with its run/")
    arguments = parser.parse_args()
    summary = json.loads((arguments.drafter / "training.json").read_text())
    lines = (
        line
        for path in arguments.drafter.glob("run/corpus/*.jsonl")
        for line in path.read_text().splitlines()
    )
    prompts = [record["ids"] for record in map(json.loads, lines) if record["held_out"]]
    report, options, rounds = summary["history"][-1], summary["options"], []
    drafts = len(report["acceptance"])
    with specc.load(arguments.artifact) as model:
        for prompt in prompts:
            most = min(options["answer_tokens"], options["max_length"] - len(prompt))
            result = model.generate(prompt, max_tokens=most, draft_tokens=drafts)
            left = len(result.token_ids) - 1
            for each in result.stats.rounds:
                rounds.append(ValidationRound.within(left, drafts, each.accepted))
                left -= rounds[-1].committed
    sides = {
        "Validation": (report["rounds"], report["tokens_per_round"], report["acceptance"]),
        "Artifact": (len(rounds), tokens_per_round(rounds), acceptance(rounds)),
    }
    rows = [
        [name, count, f"{mean:.2f}", *(f"{x:.1%}" for x in shares)]
        for name, (count, mean, shares) in sides.items()
    ]
    print_table(["", "Rounds", "Tokens a round", *map(str, range(1, drafts + 1))], rows)


if __name__ == "__main__":
    main()
