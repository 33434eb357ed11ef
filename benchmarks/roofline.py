"""Rounds and prefill against two measured limits: read bandwidth, and the peak of a multiply-add."""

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
CACHED, PREFILL = 256, 512
_PEAK_STEPS = 20_000_000
PRODUCTS_A_WORD = {"vfmadd231ps": 1, "vdpbf16ps": 2, "vpmaddwd": 2, "vpmaddubsw": 4, "vpdpbusd": 4}
# Streams a thread, and bytes fetched ahead. The fastest of these is the machine's bandwidth.
PATTERNS = ((1, 0), (1, 4096), (1, 16384), (2, 4096), (4, 0), (4, 2048))


def _built(source: str, *options: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", *options, "-o", f"{folder}/built.so"]
        subprocess.run([*command, Path(__file__).with_name(source)], check=True)
        return ctypes.CDLL(f"{folder}/built.so")


def peak_meter(instruction: str, threads: int) -> Callable[[], float]:
    """Gives products a second."""
    repeat, pool = _built("peak.c", f'-DINSTRUCTION="{instruction}"').repeat, ThreadPoolExecutor(threads)

    def products_per_second() -> float:
        began = time.perf_counter()
        words = sum(pool.map(repeat, [_PEAK_STEPS] * threads)) * _PEAK_STEPS
        return words * PRODUCTS_A_WORD[instruction] / (time.perf_counter() - began)

    return products_per_second


def bandwidth_meter(weights: Path, threads: int) -> Callable[[int, int], float]:
    read_all = _built("bandwidth.c").read_all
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
    parser.add_argument("--instruction", choices=PRODUCTS_A_WORD, required=True, help="the matmul's own")
    parser.add_argument("--width", type=int, required=True, help="of the model's hidden state")
    parser.add_argument("--untied", action="store_true", help="the embedding is not the head")
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    model = specc.load(arguments.artifact, prefix_cache=False)
    rounds, prompt, manifest = model._engine.rounds, list(range(PREFILL)), model.artifact.metadata
    weight_bytes, products = manifest.entries["plain"].weight_bytes, manifest.target.parameters
    head = manifest.target.vocabulary * arguments.width  # which prefill skips
    products -= head * arguments.untied
    meter = bandwidth_meter(arguments.artifact / WEIGHTS_FILE, usable_cores())
    peak = peak_meter(arguments.instruction, usable_cores())
    meter(*PATTERNS[0])

    read, peaks, seconds = defaultdict(list), [], defaultdict(list)
    prefills = [
        model.generate(prompt, max_tokens=1, draft_tokens=0).stats.time_to_first_token for _ in range(3)
    ]
    request, pages = Request(prompt, max_tokens=1), range(CACHED // rounds.page_size + 1)
    rounds.run([Block(request, pages, 0, prompt[:CACHED], scored=1)])
    for _ in range(arguments.repeats):
        for pattern in PATTERNS:
            read[pattern].append(meter(*pattern))
        peaks.append(peak())
        for rows in ROWS:
            rounds.run([Block(request, pages, CACHED, prompt[:rows], scored=rows)])
            seconds[rows].append(rounds.seconds)

    bandwidths = max(read.values(), key=statistics.median)
    share = [PREFILL * (products - head) / each / statistics.median(peaks) for each in prefills]
    limits = (spread([each / 1e9 for each in series], 1) for series in (bandwidths, peaks))
    print_table(["Reading, GB/s", "Peak, G products/s", "Prefill, of the peak"], [[*limits, spread(share)]])
    streamed, table = weight_bytes + CACHED * manifest.memory.cache_per_token, []
    for rows, times in seconds.items():
        floors = [max(streamed / x, rows * products / y) for x, y in zip(bandwidths, peaks, strict=True)]
        table.append([rows, spread(ratios(times, seconds[1])), spread(ratios(times, floors))])
    print_table(["Rows", "Time over one row", "Over the larger floor"], table)


if __name__ == "__main__":
    main()
