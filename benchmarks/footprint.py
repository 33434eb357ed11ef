"""The time and peak resident memory of compiling, loading and running. Mapped files count as resident."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from report import print_table, spread

TOKENS = 64


def measure(*arguments: object) -> tuple[float, int]:
    """Seconds and bytes, of a whole Python process."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {arguments}")
    return time.perf_counter() - began, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", default="ngram")
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()
    output = arguments.output
    compiling, compile_peak = measure(
        "-m", "specc", "compile", arguments.model, "--draft", arguments.draft, "-o", output
    )
    loads = [measure("-c", "import specc, sys; specc.load(sys.argv[1])", output)[0] for _ in range(5)]
    _, run_peak = measure("-m", "specc", "run", output, "--ids", 1, "--max-tokens", TOKENS, "--ignore-eos")
    memory = json.loads((output / "manifest.json").read_text())["memory"]
    weights, cache = memory["weights"], memory["cache_per_token"] * TOKENS
    rows = [
        ["Compile", f"{compiling:.0f} s, {compile_peak / weights:.2f} times the weights"],
        ["Load", f"{spread(loads)} s"],
        ["Run", f"{run_peak / (weights + cache):.2f} times the weights and the cache in use"],
    ]
    print_table(["", "Measured"], rows)


if __name__ == "__main__":
    main()
