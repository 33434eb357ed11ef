"""Plain decoding with the default thread count against one thread, beside busy processes."""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from report import print_table, ratios, spread

import specc


@contextmanager
def busy(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            stack.callback(
                stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"])).kill
            )
        yield


def rate(model: specc.Model, seconds: float) -> float:
    began, tokens = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        tokens += len(model.generate([1], max_tokens=8, draft_tokens=0, ignore_eos=True).token_ids)
    return tokens / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--busy", type=int, nargs="+", default=[0, 1, 2, 6])
    parser.add_argument("--seconds", type=float, default=2, help="of each turn")
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    rows = []
    for count in given.busy:
        with specc.load(given.artifact) as team, specc.load(given.artifact, threads=1) as one, busy(count):
            turns = [[rate(each, given.seconds) for each in (team, one)] for _ in range(given.repeats)]
        teams, ones = zip(*turns, strict=True)
        rows.append([count, spread(teams, 1), spread(ones, 1), spread(ratios(teams, ones))])
    print_table(["Busy processes", "Default, tokens/s", "One thread", "Ratio"], rows)


if __name__ == "__main__":
    main()
