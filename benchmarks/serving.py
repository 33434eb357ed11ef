"""`specc serve` and `llama-server` under guidellm's load, on loopback. The load has a core to itself."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from report import print_table, ratios, spread
from servers import running

from specc.tools.prompts import read_prompts

REQUESTS = {1: 5, 4: 10, 16: 16, 32: 32}  # by clients
LONGEST_PROMPT = 600  # characters, so that decoding is most of the work


class Point(NamedTuple):
    tokens_per_second: float
    seconds: float  # the median of a whole request


def commands(arguments: argparse.Namespace, threads: int) -> dict[str, list[object]]:
    """Prompts come again, so no server keeps their prefixes."""
    ours = [
        sys.executable,
        "-m",
        "specc",
        "serve",
        arguments.artifact,
        "--no-prefix-cache",
        "--threads",
        threads,
    ]
    slots = max(REQUESTS)
    theirs = [arguments.llama_server, "-m", arguments.gguf, "-t", threads, "-np", slots, "-c", 512 * slots]
    theirs += ["--no-cache-prompt", "--cache-ram", 0]
    return {"specc": ours, "specc, plain": [*ours, "--draft-tokens", 0], "llama-server": theirs}


def load(arguments: argparse.Namespace, url: str, folder: Path, core: int) -> list[Point]:
    backend = {"kind": "openai_http", "target": url, "max_tokens": arguments.max_tokens}
    options = {
        "backend": backend | {"extras": {"body": {"temperature": 0}}},
        "profile": {"kind": "concurrent", "streams": list(REQUESTS)},
        "constraint": {"kind": "max_requests", "count": list(REQUESTS.values())},
        "data": {"kind": "json_file", "path": str(folder / "prompts.jsonl")},
        "tokenizer": {"kind": "huggingface_auto", "model": arguments.tokenizer},
        "output": {"kind": "json", "path": str(folder / "report.json")},
    }
    flags = [word for name, value in options.items() for word in (f"--{name}", json.dumps(value))]
    command = ["taskset", "-c", str(core), arguments.guidellm, "run", "--disable-console", *flags]
    subprocess.run(command, check=True, env=os.environ | {"GUIDELLM__MAX_WORKER_PROCESSES": "1"})
    points = []
    for level in json.loads((folder / "report.json").read_text())["benchmarks"]:
        if level["requests"]["errored"]:
            raise SystemExit(f"a request failed: {level['requests']['errored'][0]['info']['error']}")
        done = level["requests"]["successful"]
        span = max(x["request_end_time"] for x in done) - min(x["request_start_time"] for x in done)
        latency = statistics.median(x["request_latency"] for x in done)
        points.append(Point(sum(x["output_tokens"] for x in done) / span, latency))
    return points


def medians(turns: list[list[Point]]) -> list[Point]:
    return [Point(*map(statistics.median, zip(*level, strict=True))) for level in zip(*turns, strict=True)]


def report(results: dict[str, list[list[Point]]], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = []
    for i, clients in enumerate(REQUESTS):
        ours, *others = rates = [[turn[i].tokens_per_second for turn in each] for each in results.values()]
        speeds = (f"{statistics.median(each):.1f}" for each in rates)
        rows.append([clients, *speeds, *(spread(ratios(ours, each)) for each in others)])
    print_table(["Clients", *results, "Over plain", "Over llama-server"], rows)
    axes = (figure := Figure(figsize=(7, 4), layout="constrained")).subplots()
    for name, turns in results.items():
        rates, seconds = zip(*(points := medians(turns)), strict=True)
        axes.plot(seconds, rates, "o-", label=name)
        for clients, point in zip(REQUESTS, points, strict=True):
            axes.annotate(str(clients), point[::-1], (4, -10), textcoords="offset points", fontsize=8)
    axes.set(xscale="log", xlabel="Seconds a request, median; labels count clients", ylabel="Output tokens/s")
    axes.set_ylim(0)
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    for name in ("--prompts", "--llama-server", "--gguf", "--plot"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--tokenizer", required=True, help="a Hub id or a folder, for guidellm")
    parser.add_argument("--guidellm", default="guidellm")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--turns", type=int, default=3)
    arguments, (*cores, last) = parser.parse_args(), sorted(os.sched_getaffinity(0))
    pinned, servers = ["taskset", "-c", ",".join(map(str, cores))], commands(arguments, len(cores))
    short = [x.prompt for x in read_prompts(arguments.prompts) if len(x.prompt) <= LONGEST_PROMPT]
    results: dict[str, list[list[Point]]] = {name: [] for name in servers}
    with tempfile.TemporaryDirectory() as folder:
        lines = (json.dumps({"prompt": short[i % len(short)]}) for i in range(sum(REQUESTS.values())))
        Path(folder, "prompts.jsonl").write_text("\n".join(lines))
        for turn in range(arguments.turns):
            for name in list(servers)[:: (-1) ** turn]:
                with running([*pinned, *servers[name]]) as url:
                    results[name].append(load(arguments, url, Path(folder), last))
            report(results, arguments.plot)


if __name__ == "__main__":
    main()
