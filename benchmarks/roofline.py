"""Plain decoding against the machine's read bandwidth, and what more rows cost."""

import argparse
import ctypes
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from report import print_table, ratios, spread

import specc
from specc.runtime.artifact import WEIGHTS_FILE
from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import Block
from specc.runtime.executors.machine import usable_cores

ROWS = (1, 2, 4, 8, 12, 16)
CACHED = 256
# Streams a thread, and bytes fetched ahead. The fastest of these is the machine's bandwidth.
PATTERNS = ((1, 0), (1, 4096), (1, 16384), (2, 4096), (4, 0), (4, 2048))


def bandwidth_meter(weights: Path, threads: int) -> Callable[[int, int], float]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("bandwidth.c"), f"{folder}/bandwidth.so"
        subprocess.run(["cc", "-O3", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
        read_all = ctypes.CDLL(library).read_all
    read_all.argtypes = [ctypes.c_size_t] * 4
    data, pool = np.memmap(weights, np.uint8, "r"), ThreadPoolExecutor(threads)
    share = len(data) // threads // 4096 * 4096

    def bytes_per_second(streams: int, distance: int) -> float:
        starts, began = [data.ctypes.data + i * share for i in range(threads)], time.perf_counter()
        list(pool.map(lambda start: read_all(start, share, streams, distance), starts))
        return share * threads / (time.perf_counter() - began)

    return bytes_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--repeats", type=int, default=21)
    arguments = parser.parse_args()
    model = specc.load(arguments.artifact)
    rounds, prompt = model._engine.rounds, list(range(CACHED))
    weight_bytes = model.artifact.metadata.entries["plain"].weight_bytes
    meter = bandwidth_meter(arguments.artifact / WEIGHTS_FILE, usable_cores())
    meter(*PATTERNS[0])

    decoded, read, seconds = [], defaultdict(list), defaultdict(list)
    for _ in range(arguments.repeats):
        stats = model.generate(prompt[:8], max_tokens=5, draft_tokens=0, ignore_eos=True).stats
        decoded.append(stats.tokens_per_second * weight_bytes)
        for pattern in PATTERNS:
            read[pattern].append(meter(*pattern))
    request, pages = Request(prompt, max_tokens=1), range(CACHED // rounds.page_size + 1)
    rounds.run([Block(request, pages, 0, prompt, scored=1)])
    for _ in range(arguments.repeats):
        for rows in ROWS:
            rounds.run([Block(request, pages, CACHED, prompt[:rows], scored=rows)])
            seconds[rows].append(rounds.seconds)

    best = max(read.values(), key=statistics.median)
    speeds = [spread([each / 1e9 for each in series], 1) for series in (best, decoded)]
    print_table(["Reading, GB/s", "Decoding, GB/s", "Ratio"], [[*speeds, spread(ratios(decoded, best))]])
    print_table(
        ["Rows", "Time over one row"], [[n, spread(ratios(seconds[n], seconds[1]))] for n in ROWS[1:]]
    )


if __name__ == "__main__":
    main()
