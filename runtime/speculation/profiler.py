"""Measures a program's costs on this machine, and keeps them on disk."""

import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from specc.runtime.engine.blocks import SPARE_SLOT
from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import Block, Rounds
from specc.runtime.speculation.costs import Costs, SmallModelCosts, Table

FORMAT_VERSION = 3
SEQUENCES = 4  # that are timed together
_ROWS, _LONG_ROWS, _LONG_CONTEXT = (1, 2, 3, 4, 6, 8, 10, 12, 16, 24, 32, 64), (1, 8), 2048
_LEAST_ROWS_TO_EXTEND = 512  # on a device that holds so many, 64 rows may still cost as little as one
_LEAST_SWEEPS, _MOST_SWEEPS, _SECONDS = 3, 15, 2.0


class Profiler:
    """`key` names the program and the machine. A file that cannot be read or written costs a measurement."""

    clock = staticmethod(time.perf_counter)

    def __init__(self, key: str, vocabulary: int) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (it never raises)
        self._path = Path(os.environ.get("SPECC_CACHE") or Path(home, "specc"), "costs", f"{key}.json")
        self._vocabulary = vocabulary

    def costs(self, rounds: Rounds, page: int, slots: Sequence[int] = ()) -> Costs:
        """`page`, which stands for all of a sequence's, and those `slots` of state may be overwritten."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
            return self._read(rounds.max_rows)
        pages = [page] * rounds.plan.pages_per_sequence
        table = _time_target(rounds, pages, self._vocabulary)
        costs = Costs(table, _time_small_model(rounds, pages), _time_sequence(rounds, pages, slots, table))
        saved = {"format_version": FORMAT_VERSION, "seconds": costs.table, "drafter": vars(costs.drafter)}
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self._path.parent, delete=False) as file:
                json.dump(saved | {"sequence": costs.sequence}, file)
            Path(file.name).replace(self._path)
        return costs

    def discard(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def _read(self, max_rows: int) -> Costs:
        saved = json.loads(self._path.read_bytes())
        table = {int(at): {int(n): float(x) for n, x in row.items()} for at, row in saved["seconds"].items()}
        is_sound = all(0 < n <= max_rows and 0 < x < 1e6 for row in table.values() for n, x in row.items())
        is_sound &= all(0 <= x < 1e6 for x in (saved["sequence"], *saved["drafter"].values()))
        if saved["format_version"] != FORMAT_VERSION or not is_sound:
            raise ValueError(self._path)
        costs = Costs(table, SmallModelCosts(**saved["drafter"]), saved["sequence"])
        costs.next_row(1, 0)
        return costs


def _room(rounds: Rounds, pages: list[int]) -> int:
    return len(pages) * rounds.page_size - rounds.max_drafts - 1


def _time_target(rounds: Rounds, pages: list[int], vocabulary: int) -> Table:
    """A few timings of each size. The tokens differ, so that more rows reach more experts."""
    room = _room(rounds, pages)
    sizes = [(0, rows) for rows in _ROWS if rows <= max(room, 2)]
    if room >= _ROWS[-1] and rounds.max_rows >= _LEAST_ROWS_TO_EXTEND:
        most = min(rounds.plan.max_scored, rounds.max_sequences * _ROWS[-1])
        sizes += [(0, 1 << bits) for bits in range(_ROWS[-1].bit_length(), most.bit_length())]
    if room > 2 * _ROWS[-1]:
        sizes += [(min(room - _LONG_ROWS[-1], _LONG_CONTEXT), rows) for rows in _LONG_ROWS]
    request, sweeps, deadline = Request([0], 1), list[list[float]](), time.monotonic() + _SECONDS
    chooser = np.random.default_rng(0)

    def seconds(cached: int, rows: int) -> float:
        each = min(rows, _ROWS[-1])
        texts = chooser.integers(vocabulary, size=(rows // each, each)).tolist()
        rounds.run([Block(request, pages, cached, tokens, scored=each) for tokens in texts])
        return rounds.seconds

    while len(sweeps) < (_MOST_SWEEPS if time.monotonic() < deadline else _LEAST_SWEEPS):
        sweeps.append([seconds(*size) for size in sizes])
    table = defaultdict[int, dict[int, float]](dict)
    for (cached, rows), typical in zip(sizes, _without_drift(sweeps), strict=True):
        table[cached][rows] = typical
    return dict(table)


def _without_drift(sweeps: list[list[float]]) -> list[float]:
    """Medians, once each sweep is scaled to the same pace. A minimum would record a size's luck."""
    paces = np.median(sweeps / np.median(sweeps, axis=0), axis=1, keepdims=True)
    return np.median(sweeps / paces, axis=0).tolist()


def _time_sequence(rounds: Rounds, pages: list[int], slots: Sequence[int], table: Table) -> float:
    """A few sequences of one row, against one of as many rows. Each has its own state, as real ones do."""
    most = min(SEQUENCES, rounds.max_sequences, rounds.max_drafts + 1, _room(rounds, pages) - 1)
    if (count := max((rows for rows in table[0] if rows <= most), default=1)) == 1:
        return 0.0
    request, ratios = Request([0], 1), []
    own = [(each, each) for each in [*slots, *[SPARE_SLOT] * count][:count]]
    for _ in range(_LEAST_SWEEPS):  # at position 0 no state would be read
        rounds.run([Block(request, pages, 1, [0] * count, count)])
        together = rounds.seconds
        rounds.run([Block(request, pages, 1, [0], 1, slots=each) for each in own])
        ratios.append(rounds.seconds / together)
    return max(float(np.median(ratios)) - 1, 0.0) * table[0][count] / (count - 1)


def _time_small_model(rounds: Rounds, pages: list[int]) -> SmallModelCosts:
    """One step, with and without positions to catch up on."""
    length = min(_ROWS[-1], _room(rounds, pages) - 2, rounds.max_rows - 2)
    if rounds.drafter.reads_states or rounds.drafter.drafts_in_blocks or length < 1:
        return SmallModelCosts()
    request, timings = Request([0], rounds.max_drafts + 2), []
    for absorbed in (length + 1, 1) * _LEAST_SWEEPS:
        (result,) = rounds.run([Block(request, pages, length, [0], 1, draft_steps=1, absorbed=absorbed)])
        if result.absorbed == absorbed:  # it has no cache
            return SmallModelCosts()
        timings.append(rounds.drafting_seconds)
    step, caught_up = np.median(np.reshape(timings, (-1, 2)), axis=0).tolist()
    return SmallModelCosts(step, max(caught_up - step, 0.0) / length)
