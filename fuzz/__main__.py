"""`python -m fuzz HARNESS FOLDER SECONDS` fuzzes for that much CPU time. It goes on past findings.

FOLDER keeps the corpus, and one case with its traceback for each kind of finding.
"""

import importlib
import json
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import atheris

CASE_SECONDS, CASE_BYTES = 3, 256 << 20
ADDRESS_SPACE = 32 << 30
ROOT = Path(__file__).parents[1]


class OverBudget(BaseException):
    """Not an Exception, which the parsers would turn into a refusal."""


def out_of_time(*_: object) -> None:
    raise OverBudget(f"over {CASE_SECONDS} s")


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def record(findings: Path, data: bytes, error: BaseException) -> None:
    """Two findings are of one kind if the same exception leaves specc, or the harness, at the same line."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [x for x in frames if x.filename.startswith(str(ROOT)) and "site-packages" not in x.filename]
    last = [x for x in ours if x.name != "out_of_time"][-1]
    path = findings / f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}.json"
    if not path.exists() or len(data) < path.stat().st_size:
        path.write_bytes(data)
        path.with_suffix(".txt").write_text("".join(traceback.format_exception(error)), errors="replace")


def main(name: str, folder: str, seconds: str) -> None:
    corpus, findings = (Path(folder, name, each) for each in ("corpus", "findings"))
    for each in (corpus, findings):
        each.mkdir(parents=True, exist_ok=True)
    sys.path += [str(ROOT / "tests"), str(ROOT / "tests" / "server")]  # for their tiny models
    with atheris.instrument_imports(include=["specc"], enable_loader_override=False):
        harness = importlib.import_module(f"fuzz.{name}")
    from fuzz.mutation import Mutator

    scratch = tempfile.TemporaryDirectory()
    seeds = harness.seeds(Path(scratch.name))
    for number, seed in enumerate(seeds):
        harness.check(seed, Path(scratch.name))  # which also makes the late imports, outside any budget
        (corpus / f"seed-{number}").write_text(json.dumps(seed))
    started, runs, accepted = time.process_time(), 0, 0

    def run(data: bytes) -> None:
        nonlocal runs, accepted
        if (spent := time.process_time() - started) > float(seconds):
            kinds = sorted(findings.glob("*.json"))
            print(
                f"{name}: {runs} cases in {spent:.0f} s, {accepted} accepted, {len(kinds)} kinds of finding"
            )
            print(*kinds, sep="\n", flush=True)
            scratch.cleanup()
            os._exit(bool(kinds))  # libFuzzer takes an ordinary exit for a crash
        runs, peak = runs + 1, peak_memory()
        try:
            signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
            if data and harness.check(json.loads(data), Path(scratch.name)):
                mutator.accepted.append(data)
                accepted += 1
            if peak_memory() > peak + CASE_BYTES:
                raise OverBudget(f"over {CASE_BYTES >> 20} MiB")
        except BaseException as error:  # a panic in a Rust library is not an Exception either
            signal.setitimer(signal.ITIMER_PROF, 0)
            record(findings, data, error)
        signal.setitimer(signal.ITIMER_PROF, 0)

    mutator = Mutator(seeds, harness.WORDS, lambda *given: atheris.Mutate(*given))  # Fuzz() rebinds it
    signal.signal(signal.SIGPROF, out_of_time)
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    flags = ["-max_len=131072", "-cross_over=0", "-timeout=60", "-rss_limit_mb=4096", "-mutate_depth=1"]
    atheris.Setup([name, *flags, f"-artifact_prefix={findings}/", str(corpus)], run, custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
