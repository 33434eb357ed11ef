"""Many huge requests at once against `specc serve`: how fast they are refused, and what others notice."""

import argparse
import json
import math
import sys
import threading
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from report import print_table
from servers import LOOPBACK, started

SIZE = 4_000_000
SLOWEST_REFUSAL, MOST_MEGABYTES, SLOWEST_HEALTH = 2.0, 500, 0.5


def loads() -> dict[str, tuple[str, bytes]]:
    text = " ".join(f"Fact {number} is about rivers." for number in range(SIZE // 20))[:SIZE]
    bodies = {
        "prompt": ("completions", {"prompt": text}),
        "chat": ("chat/completions", {"messages": [{"role": "user", "content": text}]}),
        "empty arrays": ("completions", {"prompt": [[]] * (SIZE // 3)}),
        "token ids": ("completions", {"prompt": [10_000] * (SIZE // 6)}),
    }
    return {
        name: (f"/v1/{route}", json.dumps(body, separators=(",", ":")).encode())
        for name, (route, body) in bodies.items()
    }


def timed(url: str, body: bytes | None = None) -> tuple[int, float]:
    """The status, and the seconds until it came."""
    began = time.perf_counter()
    try:
        reply = LOOPBACK.open(url, body, timeout=120)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, time.perf_counter() - began


def slowest_health(url: str, done: threading.Event) -> float:
    slowest = 0.0
    while True:
        status, seconds = timed(f"{url}/health")
        slowest = max(slowest, seconds if status == 200 else math.inf)
        if done.wait(0.02):
            return slowest


def megabytes(process: int, key: str) -> float:
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.partition(f"{key}:")[2].split()[0]) * 1024 / 1e6


def measure(url: str, process: int, route: str, body: bytes, clients: int) -> tuple[int, float, float, float]:
    """How many were refused, the slowest answer, the rise to peak memory, and the slowest `/health`."""
    Path(f"/proc/{process}/clear_refs").write_text("5")  # resets the peak
    before, done = megabytes(process, "VmRSS"), threading.Event()
    with ThreadPoolExecutor(clients + 1) as pool:
        health = pool.submit(slowest_health, url, done)
        try:
            statuses, seconds = zip(*pool.map(timed, [url + route] * clients, [body] * clients), strict=True)
        finally:
            done.set()
    return statuses.count(400), max(seconds), megabytes(process, "VmHWM") - before, health.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path, help="with a tokenizer and a chat template")
    parser.add_argument("--clients", type=int, default=40)
    arguments, rows = parser.parse_args(), []
    for name, (route, body) in loads().items():
        with started([sys.executable, "-m", "specc", "serve", arguments.artifact]) as (url, process):
            refused, slowest, rise, health = measure(url, process, route, body, arguments.clients)
        is_met = (
            refused == arguments.clients
            and slowest < SLOWEST_REFUSAL
            and rise < MOST_MEGABYTES
            and health < SLOWEST_HEALTH
        )
        rows.append(
            [name, refused, f"{slowest:.2f}", f"{rise:.0f}", f"{health:.2f}", "met" if is_met else "missed"]
        )
    print_table(["4 MB of", "Refused", "Slowest, s", "Memory rise, MB", "Slowest /health, s", "Goal"], rows)
    sys.exit(any(row[-1] == "missed" for row in rows))


if __name__ == "__main__":
    main()
