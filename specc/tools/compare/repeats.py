"""Repeats every case until the fastest variant is known, or the time for that is spent."""

import statistics
import time
from collections.abc import Sequence

from specc.compiler.artifacts import Progress
from specc.tools.compare.intervals import is_settled, ratio
from specc.tools.compare.options import MAX_REPEATS
from specc.tools.compare.trials import Trial


def measure(trials: Sequence[Trial], least: int, budget: float, progress: Progress) -> int:
    """Returns the number of repeats. It doubles between looks, since each may take noise for a lead."""
    for trial in trials:
        trial.warm_up()
    started = time.monotonic()
    for done in range(least):
        for number, trial in enumerate(trials):
            progress("Timing the variants", (done + number / len(trials)) / least)
            trial.repeat()
    done, now = least, time.monotonic()
    each, deadline = (now - started) / least, now + budget
    while not _is_settled(trials):
        for _ in range(done):
            if done == MAX_REPEATS or (left := deadline - time.monotonic()) <= each:
                return done
            progress("Too noisy to tell, so repeating", 1 - left / budget)
            for trial in trials:
                trial.repeat()
            done += 1
    return done


def _is_settled(trials: Sequence[Trial]) -> bool:
    """Over all cases together, as the winner is chosen."""
    rates = [
        [*map(statistics.geometric_mean, zip(*(trial.records[each].rates for trial in trials), strict=True))]
        for each in trials[0].variants
    ]
    fastest = max(rates, key=statistics.geometric_mean)
    return all(is_settled(ratio(each, fastest)) for each in rates)
