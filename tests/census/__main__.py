"""Runs the census. Each type's result is saved, so a second run goes on where the first one stopped."""

import argparse
import json
import multiprocessing
import resource
import signal
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from kit import tiny, tokens

import specc
from census.instances import decoder_types, tiny_instance
from census.sizes import POSITIONS
from census.trial import difference, reference_logits

CLASSES = ("equal", "wrong", "refused", "crashed", "could-not-build")
_MOST_SECONDS, _MOST_BYTES = 120, 6 << 30  # of CPU time and of memory, for one type
_FAULTS = ("please report", "failed (")  # in errors that specc did not foresee


def outcome(name):
    try:
        source = tiny_instance(name)
        if not (reference_logits(source, tokens(POSITIONS)) < torch.inf).all():
            raise ValueError("its own logits are not numbers")
    except Exception as error:
        return "could-not-build", f"{type(error).__name__}: {error}"
    try:
        wrong = difference(source, backend="torch")
    except specc.SpeccError as error:
        return "crashed" if any(each in str(error) for each in _FAULTS) else "refused", str(error)
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"
    return ("wrong", wrong) if wrong else ("equal", "")


def save(path, kind, message, seconds):
    path.write_text(json.dumps({"class": kind, "message": " ".join(message.split()), "seconds": seconds}))


def try_in_this_process(name, path):
    resource.setrlimit(resource.RLIMIT_CPU, (_MOST_SECONDS, _MOST_SECONDS + 5))
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    save(path, *outcome(name), round(time.process_time(), 1))


def try_in_a_fork(name, path):
    process = multiprocessing.get_context("fork").Process(target=try_in_this_process, args=(name, path))
    process.start()
    process.join()
    if code := process.exitcode:
        save(path, "crashed", signal.strsignal(-code) if code < 0 else f"exit status {code}", None)


def show(name, result):
    print(f"{name:28}{result['class']:17}{result['message'][:300]}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="census", description=__doc__)
    parser.add_argument("types", nargs="*", help="run just these, even if they have results")
    parser.add_argument("--again", nargs="+", choices=CLASSES, default=[], help="forget these results first")
    parser.add_argument("--results", type=Path, default=Path("build/census"), help="the folder of results")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a fork would lose the others
    options.results.mkdir(parents=True, exist_ok=True)
    paths = {name: options.results / f"{name}.json" for name in options.types or decoder_types()}
    for path in filter(Path.exists, paths.values()):
        if options.types or json.loads(path.read_text())["class"] in options.again:
            path.unlink()

    specc.compile(tiny(num_hidden_layers=1), backend="torch").close()  # so that no fork imports the compiler
    results = {}
    for name, path in paths.items():
        if not path.exists():
            try_in_a_fork(name, path)
        results[name] = json.loads(path.read_text())
        if results[name]["class"] != "equal":
            show(name, results[name])
    counts = Counter(each["class"] for each in results.values())
    print(f"\n{len(results)} types: " + ", ".join(f"{counts[each]} {each}" for each in CLASSES))
    return int(counts["wrong"] + counts["crashed"] > 0)


raise SystemExit(main())
