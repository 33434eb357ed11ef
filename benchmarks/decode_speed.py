"""Decoding beside an older checkout. Each runs its own artifact in its own process, and they take turns."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from report import print_table, ratios, with_range

from specc.tools.prompts import read_prompts

# It uses only the released API, so that any checkout can run it.
_WORKER = """
import json, sys, specc
model = specc.load(sys.argv[1], prefix_cache=False)
for line in sys.stdin:
    print(json.dumps(model.generate(**json.loads(line)).to_json()), flush=True)
"""
MODES = {"plain": 0, "auto": "auto"}


@contextmanager
def worker(checkout: Path, artifact: Path) -> Iterator[Callable[..., Any]]:
    command, environment = (
        [sys.executable, "-c", _WORKER, artifact.resolve()],
        os.environ | {"PYTHONPATH": ""},
    )
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=checkout, env=environment, **pipes) as process:

        def generate(**request: Any) -> Any:
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        generate(prompt="Hello", max_tokens=16)  # it profiles its costs on first use
        yield generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--against", type=Path, nargs=2, metavar=("CHECKOUT", "ARTIFACT"), required=True)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int, default=64)
    given = parser.parse_args()
    results: dict[str, tuple[list[Any], list[Any]]] = {mode: ([], []) for mode in MODES}
    with worker(Path(__file__).parents[1], given.artifact) as ours, worker(*given.against) as theirs:
        for number, entry in enumerate(read_prompts(given.prompts)[: given.limit]):
            for mode, drafts in MODES.items():
                for generate, found in [*zip((ours, theirs), results[mode], strict=True)][:: (-1) ** number]:
                    found.append(
                        generate(prompt=entry.prompt, max_tokens=given.max_tokens, draft_tokens=drafts)
                    )
    rows = []
    for mode, sides in results.items():
        pairs = [pair for pair in zip(*sides, strict=True) if all(len(x["token_ids"]) > 1 for x in pair)]
        now, before = (rate(side) for side in zip(*pairs, strict=True))
        each = ratios(*([rate([result]) for result in side] for side in zip(*pairs, strict=True)))
        same = sum(first["token_ids"] == second["token_ids"] for first, second in pairs)
        rows.append(
            [mode, f"{now:.1f}", f"{before:.1f}", with_range(now / before, each), f"{same} of {len(pairs)}"]
        )
    print_table(["Tokens/s", "This checkout", "The other", "Ratio", "Same ids"], rows)


def rate(results: Any) -> float:
    stats = [each["stats"] for each in results]
    return sum(each["generated_tokens"] - 1 for each in stats) / sum(each["decode_seconds"] for each in stats)


if __name__ == "__main__":
    main()
