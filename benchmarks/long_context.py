"""Time and memory as the prompt grows, with speculation and without, or in turns with `llama-bench`."""

import argparse
import json
import re
import resource
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from report import print_table, ratios, spread
from turns import engines, race, rate

import specc
from specc.runtime.engine.request import Request
from specc.runtime.executors.machine import usable_cores
from specc.tools.prompts import read_prompts

DRAFT_TOKENS = {"plain": 0, "auto": None}
QUESTIONS = (
    "Summarize the text above.",
    "What is the last passage about?",
    "Write a story on another subject.",
)
Rates = tuple[float, float]  # tokens a second: in prefill, and in plain decoding after it


def with_speculation(model: specc.Model, text: list[int], lengths: list[int], max_tokens: int) -> None:
    field, rows = engines(model, DRAFT_TOKENS), list[list[object]]()
    for length in sorted(lengths):
        races, shift = [], len(rows)  # so that no length finds another's pages
        for question in map(model.encode, QUESTIONS):
            prompt = text[shift : shift + length - len(question)] + question
            requests = {
                name: Request(prompt, max_tokens, draft_tokens=drafts, tree=True)
                for name, drafts in DRAFT_TOKENS.items()
            }
            races.append(race(field, requests))
        rates = [[rate([each[name]]) for each in races] for name in ("auto", "plain")]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        times = f"{races[0]['plain'].prefill_seconds:.1f}", f"{1e3 / statistics.median(rates[1]):.1f}"
        rows.append([length, *times, spread(ratios(*rates)), f"{peak:.0f}"])
    print_table(["Prompt", "Prefill, s", "A plain token, ms", "Speed-up", "Peak memory, MiB"], rows)


def ours(model: specc.Model, text: list[int], length: int, answer: int) -> Rates:
    stats = model.generate(text[:length], max_tokens=answer + 1, draft_tokens=0, ignore_eos=True).stats
    return length / stats.time_to_first_token, answer / stats.decode_seconds


def _bench(command: str, options: str) -> tuple[float, list[tuple[float, str]]]:
    """Its rate of decoding, and the lines of its log with the times at which they came."""
    words = shlex.split(f"{command} {options} -p 0 -t {usable_cores()} -r 1 -o json")
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, errors="replace") as process:
        assert process.stdout and process.stderr
        log, output = [(time.perf_counter(), line) for line in process.stderr], process.stdout.read()
    if process.returncode:
        raise SystemExit(f"{command} failed: {''.join(line for _, line in log[-3:])}")
    return float(json.loads(output[output.index("[\n") :])[0]["avg_ts"]), log


def llama_cpp(command: str, length: int, answer: int) -> Rates:
    """It does not time the prefill before decoding at a depth, but says when that starts and ends."""
    decoding, log = _bench(command, f"-n {answer} -d {length} --progress")
    began, ended = (next(at for at, line in log if x in line) for x in (": depth run", ": generation run"))
    return length / (ended - began), decoding


def ik_llama_cpp(command: str, length: int, answer: int) -> Rates:
    decoding, log = _bench(command, f"-n 0 -gp {length},{answer} -v")
    (milliseconds,) = re.findall(r"prompt eval time = +(\S+) ms", "".join(line for _, line in log))
    return 1e3 * length / float(milliseconds), decoding


def in_turns(field: dict[str, Callable[[int, int], Rates]], length: int, answer: int, turns: int) -> None:
    runs = {name: list[Rates]() for name in field}
    for _ in range(turns):
        for name, run in field.items():
            runs[name].append(run(length, answer))
    rows = [[name, *(spread(x, 1) for x in zip(*each, strict=True))] for name, each in runs.items()]
    print_table([f"Tokens/s at {length}", "Prefill", "Decoding"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifacts", type=Path, nargs="+")
    parser.add_argument("--prompts", type=Path, required=True, help="their text is joined")
    parser.add_argument("--lengths", type=int, nargs="+", default=[800, 8000])
    parser.add_argument("--max-tokens", type=int, default=64)
    for peer in ("--llama-cpp", "--ik-llama-cpp"):
        parser.add_argument(
            peer,
            nargs="+",
            default=[],
            metavar="TEXT",
            help="'LLAMA_BENCH -m GGUF', then each set of options",
        )
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    peers: dict[str, Callable[[int, int], Rates]] = {
        f"{name} {options}": partial(run, f"{given[0]} {options}")
        for name, run, given in (
            ("llama.cpp", llama_cpp, arguments.llama_cpp),
            ("ik_llama.cpp", ik_llama_cpp, arguments.ik_llama_cpp),
        )
        for options in given[1:] or [""] * len(given)
    }
    models = {each.name: specc.load(each, prefix_cache=not peers) for each in arguments.artifacts}
    first = next(iter(models.values()))
    text = [token for each in read_prompts(arguments.prompts) for token in first.encode(each.prompt)]
    if len(text) < max(arguments.lengths):
        raise SystemExit(f"the prompts have only {len(text)} tokens")
    if not peers:
        for model in models.values():
            with_speculation(model, text, arguments.lengths, arguments.max_tokens)
        return
    field: dict[str, Callable[[int, int], Rates]] = {
        f"specc {name}": partial(ours, model, text) for name, model in models.items()
    }
    for run in field.values():
        run(8, 2)
    for length in arguments.lengths:
        in_turns(field | peers, length, arguments.max_tokens, arguments.turns)


if __name__ == "__main__":
    main()
