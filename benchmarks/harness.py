"""lm-evaluation-harness on a small multiple-choice task: against `specc serve`, and with its own back end.

It needs `pip install lm-eval[api]`. Both sides are in f32, and it fails if they disagree.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
from report import print_table
from servers import running

import specc

TOLERANCE = 1e-3  # nats, on the sum over a choice's tokens
# The right choice is the first.
QUESTIONS = {
    "The capital of France is": ["Paris", "Lisbon", "a kind of cheese"],
    "At sea level, water boils at": ["100 degrees Celsius", "12 degrees Celsius", "midnight"],
    "A spider has": ["eight legs", "six legs", "two wings and a beak"],
    "To cut a sheet of paper, you would use": ["a pair of scissors", "a wet sponge", "a pillow"],
    "Seven times eight is": ["56", "54", "65"],
    "In German, a street is called": ["Straße", "Käse", "道"],
    "def add(a, b):\n    return": ["a + b", "a - b", "None"],
    "The baker rose early, " * 60 + "and took from the oven": ["the bread", "the moon", "his bicycle"],
}


def write_task(folder: Path) -> None:
    lines = (json.dumps({"text": text, "choices": choices, "gold": 0}) for text, choices in QUESTIONS.items())
    (data := folder / "questions.jsonl").write_text("\n".join(lines))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        **{"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "gold"},
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "questions.yaml").write_text(json.dumps(task))


def evaluated(folder: Path, back_end: str, **arguments: Any) -> tuple[float, list[tuple[float, bool]]]:
    """The accuracy, and each choice's log-likelihood with whether greedy decoding would give it."""
    tasks = TaskManager(include_path=folder, include_defaults=False)
    found = simple_evaluate(
        back_end, arguments, ["questions"], batch_size=3, device="cpu", task_manager=tasks, bootstrap_iters=0
    )
    choices = [each for sample in found["samples"]["questions"] for each in sample["filtered_resps"]]
    return found["results"]["questions"]["acc,none"], choices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub id or a folder")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as name:
        write_task(folder := Path(name))
        specc.compile(model, output=folder / "served", weights="f32", context=2048).close()
        with running([sys.executable, "-m", "specc", "serve", folder / "served"]) as url:
            tokenizer = {"tokenizer": model, "tokenizer_backend": "huggingface"}
            address = {"model": "served", "base_url": f"{url}/v1/completions"}
            accuracy, ours = evaluated(folder, "local-completions", **address, **tokenizer)
        expected, theirs = evaluated(folder, "hf", pretrained=model, dtype="float32")
    gap = max(abs(x[0] - y[0]) for x, y in zip(ours, theirs, strict=True))
    greedy = [[is_greedy for _, is_greedy in side] for side in (ours, theirs)]
    rows = [["specc serve", accuracy, sum(greedy[0])], ["Hugging Face", expected, sum(greedy[1])]]
    print_table(["", "Accuracy", "Greedy choices"], rows)
    print(f"Over {len(ours)} choices, the log-likelihoods differ by at most {gap:.2g}.")
    if not (gap < TOLERANCE and accuracy == expected and greedy[0] == greedy[1]):
        raise SystemExit("the two disagree")


if __name__ == "__main__":
    main()
