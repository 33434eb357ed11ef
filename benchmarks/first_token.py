"""From a model's file to the first token of `specc run`: with an empty cache, and then again. Linux only.

The files are read once beforehand, so that no disk is timed. Memory is as in `compile_memory.py`.
"""

import argparse
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from compile_memory import CHECKOUT, anonymous_bytes
from report import print_table, spread

PROMPT = "Why is the sky blue?"


def first_token(arguments: list[str], cache: str) -> tuple[float, int]:
    """The seconds until a new process prints, and its peak anonymous memory until then."""
    command = [sys.executable, "-m", "specc", "run", *arguments, PROMPT, "--max-tokens", "8"]
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT), "SPECC_CACHE": cache}
    began, peak = time.perf_counter(), 0
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        while not select.select([process.stdout], [], [], 0.05)[0]:
            peak = max(peak, anonymous_bytes(process.pid))
        seconds = time.perf_counter() - began
        process.communicate()
    if process.returncode:
        sys.exit(f"failed: specc run {' '.join(arguments)}")
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--draft", type=Path, required=True, metavar="FILE")
    parser.add_argument("--repeats", type=int, default=3, help="of the later runs")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for each file's cache, with its artifact")
    options = parser.parse_args()
    if options.keep and (used := [x.stem for x in options.files if (options.keep / x.stem).exists()]):
        parser.error(f"{options.keep / used[0]} exists, and a first run needs an empty cache")
    rows = []
    for path in options.files:
        for each in (path, options.draft):
            with each.open("rb") as file:
                while file.read(1 << 24):
                    pass
        with tempfile.TemporaryDirectory(prefix="specc-") as scratch:
            cache = str(options.keep.resolve() / path.stem) if options.keep else scratch
            arguments = [str(path), "--draft", str(options.draft)]
            (seconds, peak), *later = (first_token(arguments, cache) for _ in range(1 + options.repeats))
        rows.append([path.name, f"{seconds:.1f}", spread([each for each, _ in later]), f"{peak / 1e9:.2f}"])
    print_table(["File", "First run, s", "Later runs, s", "First run's anonymous memory, GB"], rows)


if __name__ == "__main__":
    main()
