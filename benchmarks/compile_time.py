"""How long `specc compile` takes, side by side with another checkout.

Each measurement is a new process with a cache of its own. Where a case has a first compile, that one fills
the cache and is not timed. The checkouts take turns, and swap places at each repeat.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from report import print_table, ratios, spread

ROOT = Path(__file__).parents[1]
SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SHIPPED = (SMALL, "--draft", str(ROOT / "examples" / "smollm2-135m-peagle"))


@dataclass(frozen=True)
class Case:
    timed: tuple[str, ...]
    first: tuple[str, ...] = ()


CASES = {
    "135m": Case(SHIPPED),
    "1.7b-int4": Case((LARGE, "--draft", SMALL, "--weights", "int4")),
    "unchanged": Case(SHIPPED, first=SHIPPED),
    "other-drafter": Case(SHIPPED, first=(SMALL,)),
    "other-precision": Case((*SHIPPED, "--weights", "int8"), first=SHIPPED),
}


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def compile_once(checkout: Path, arguments: tuple[str, ...], scratch: Path) -> tuple[float, float]:
    """Wall and CPU seconds. Models come from the Hub's cache alone, so that no network is timed."""
    settings = {"PYTHONPATH": str(checkout), "SPECC_CACHE": str(scratch / "cache"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "specc", "compile", *arguments, "--output", str(scratch / "artifact")]
    wall, cpu = time.perf_counter(), cpu_seconds()
    done = subprocess.run(command, cwd=checkout, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{checkout} failed to compile {' '.join(arguments)}: {done.stderr.strip()[-400:]}")
    return time.perf_counter() - wall, cpu_seconds() - cpu


def measure(checkout: Path, case: Case, keep: Path | None) -> tuple[float, float]:
    with tempfile.TemporaryDirectory(prefix="specc-") as scratch:
        if case.first:
            compile_once(checkout, case.first, Path(scratch))
        seconds = compile_once(checkout, case.timed, Path(scratch))
        if keep and not keep.exists():
            keep.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(Path(scratch, "artifact"), keep)
        return seconds


def prepare(checkouts: list[Path], cases: list[Case]) -> None:
    """Downloads the models and reads them once, and gives each checkout its bytecode."""
    from specc.frontend.sources.location import locate

    for name in {SMALL, LARGE} & {word for case in cases for word in case.timed}:
        for path in locate(name).glob("*.safetensors"):
            with path.open("rb") as file:
                while file.read(1 << 24):
                    pass
    for checkout in checkouts:
        folders = [str(checkout / name) for name in ("specc", "passes", "codegen", "runtime")]
        subprocess.run([sys.executable, "-m", "compileall", "-q", *folders], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="DIR", help="an older checkout")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="for the artifacts, as this/CASE and other/CASE"
    )
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.against and not (options.against / "specc" / "__main__.py").is_file():
        parser.error(f"{options.against} is not a checkout of specc")
    checkouts = [ROOT, *([options.against.resolve()] if options.against else [])]
    prepare(checkouts, [CASES[name] for name in options.cases])
    rows = []
    for name in options.cases:
        times: list[list[tuple[float, float]]] = [[] for _ in checkouts]
        for repeat in range(options.repeats):
            for checkout, found in list(zip(checkouts, times, strict=True))[:: -1 if repeat % 2 else 1]:
                keep = options.keep and options.keep / ("this" if checkout == ROOT else "other") / name
                found.append(measure(checkout, CASES[name], keep))
                print(f"{name}, {checkout}: {found[-1][0]:.1f} s, {found[-1][1]:.1f} CPU", file=sys.stderr)
        for column, clock in enumerate(("wall", "CPU")):
            ours, *theirs = ([each[column] for each in found] for found in times)
            others = [spread(theirs[0], 1), spread(ratios(ours, theirs[0]))] if theirs else []
            rows.append([name, clock, spread(ours, 1), *others])
    print_table(["case", "seconds", "this checkout", *(["the other", "ratio"] if theirs else [])], rows)


if __name__ == "__main__":
    main()
