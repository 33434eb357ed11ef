"""The arena and the pool of state that a program runs in. The system backs only what is touched."""

import mmap
import struct
import sys
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specc.runtime.artifact.plan import STATE_SPACES, LaunchPlan
from specc.runtime.errors import SpeccError
from specc.runtime.executors.machine import memory_bytes

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
OVERREAD = 4096  # kernels read whole vectors
_LEAST_SLOTS = 3  # a spare, and one sequence's beside the checkpoint that it starts from
_SLOTS_A_SEQUENCE = 3  # its own, and checkpoints in its prompt and its answer
_WINDOWS_A_SEQUENCE = 2  # its own, and a cached prefix's


def allocate(size: int) -> NDArray[np.uint8]:
    try:
        region = mmap.mmap(-1, size + OVERREAD, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except OSError as error:
        raise SpeccError(
            f"cannot reserve {size / 2**20:.0f} MiB: {error.strerror}; compile with a smaller --context"
        ) from error
    with suppress(OSError, AttributeError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, np.uint8)


class Memory:
    """`buffers` are typed views at their full capacity. `state` is bytes, a row for each page or slot.

    The kinds of state share `room` bytes, by default half of the machine's memory.
    """

    def __init__(
        self,
        plan: LaunchPlan,
        pages: int | None = None,
        refresh: Callable[[int, int], None] | None = None,
        room: int | None = None,
    ) -> None:
        self._plan, self._refresh = plan, refresh
        self._units = divide_pool(plan, memory_bytes() // 2 if room is None else room, pages)
        self.pages, self.slots = self._units["pages"], self._units["slots"]
        self.window_pages = self._units["window_pages"]
        self.arena = allocate(plan.arena_bytes)
        self.pool = allocate(0 if refresh else pool_bytes(plan, self._units))  # a GPU keeps its own
        self.counts = {name: self.arena[at : at + 4].view(np.int32) for name, at in plan.counts.items()}
        self.buffers: dict[str, NDArray[Any]] = {}
        self._flat: dict[str, tuple[Any, int]] = {}
        self._updated: dict[str, dict[int, Sequence[float]]] = {name: {} for name in plan.buffers}
        self._counts = {name: each.data for name, each in self.counts.items()}
        for name, entry in plan.buffers.items():
            flat = self.arena[entry.offset :][: entry.capacity * entry.pitch * 4]
            self.buffers[name] = flat.view(entry.dtype).reshape(-1, entry.pitch)[:, : entry.width]
            self._flat[name] = flat.view(entry.dtype).data, entry.pitch
        self.state: dict[str, NDArray[np.uint8]] = {}
        spaces = self.state_spaces(0)
        for name, entry in () if refresh else plan.state.items():
            start, units = spaces[STATE_SPACES[str(entry.extent)]]
            own = self.pool[start + entry.offset * units :][: entry.row_bytes * units]
            self.state[name] = own.reshape(units, entry.row_bytes)

    def state_spaces(self, pool_address: int) -> dict[str, tuple[int, int]]:
        """Where each kind of state starts, and its number of units, which multiplies a launch's offsets."""
        spaces = {}
        for kind, units in self._units.items():
            spaces[STATE_SPACES[kind]] = pool_address, units
            pool_address += units * self._plan.unit_bytes(kind)
        return spaces

    def put(self, name: str, row: int, values: Sequence[float]) -> None:
        """From the start of a row on. A round leaves the caches cold, and then numpy's indexing is slow."""
        flat, pitch = self._flat[name]
        flat[row * pitch : row * pitch + len(values)] = array(flat.format, values)

    def put_column(self, name: str, column: int, values: Sequence[float], first: int = 0) -> None:
        flat, pitch = self._flat[name]
        packed = struct.pack(f"{len(values)}{flat.format}", *values)  # twice as fast as `array`, for many
        flat[first * pitch + column : (first + len(values)) * pitch : pitch] = memoryview(packed).cast(
            flat.format
        )

    def update(self, name: str, rows: Sequence[Sequence[float]]) -> None:
        """Puts the rows that differ from last time. Nothing else may write to this buffer."""
        known = self._updated[name]
        for row, values in enumerate(rows):
            if values != known.get(row):
                known.pop(row, None)  # in case of an interrupt
                self.put(name, row, values)
                known[row] = values[:]

    def get(self, name: str, row: int, count: int) -> list[Any]:
        flat, pitch = self._flat[name]
        return flat[row * pitch : row * pitch + count].tolist()

    def get_column(self, name: str, column: int, count: int, first: int = 0) -> list[Any]:
        flat, pitch = self._flat[name]
        return flat[first * pitch + column : (first + count) * pitch : pitch].tolist()

    def get_rows(self, name: str, counts: Sequence[int], first: int = 0) -> list[list[Any]]:
        """That many values from the start of each row."""
        flat, pitch = self._flat[name]
        return [flat[row * pitch : row * pitch + count].tolist() for row, count in enumerate(counts, first)]

    def set_count(self, extent: str, count: int) -> None:
        self._counts[extent][0] = count

    def live(self, name: str) -> NDArray[Any]:
        """The rows of a buffer that the last round used."""
        count = int(self.counts[str(self._plan.buffers[name].extent)][0])
        if self._refresh and count:  # the true arena is on a GPU
            self._refresh(start := self.end_of(name, 0), self.end_of(name, count) - start)
        return self.buffers[name][:count]

    def element(self, name: str, row: int, column: int) -> float:
        """As `live(name)[row, column]`, but a GPU sends only that."""
        if self._refresh:
            self._refresh(self.end_of(name, row) + 4 * column, 4)
        return float(self.buffers[name][row, column])

    def end_of(self, name: str, rows: int) -> int:
        """Where a buffer's first rows end, in the arena."""
        entry = self._plan.buffers[name]
        return entry.offset + 4 * rows * entry.pitch


def divide_pool(plan: LaunchPlan, room: int, pages: int | None = None) -> dict[str, int]:
    """How many units of each kind of state to keep in `room` bytes. There is always enough for one sequence.

    Slots take up to half. Unless `pages` is given, what sliding windows leave of the rest holds up to a full
    context for every sequence.
    """
    slots = 0
    if plan.slot_bytes:
        wanted = 1 + _SLOTS_A_SEQUENCE * plan.buffers["slot_table"].capacity
        slots = max(_LEAST_SLOTS, min(wanted, room // 2 // plan.slot_bytes))
    room -= slots * plan.slot_bytes
    window_pages = _window_pages(plan, room) if plan.window else 0
    if not pages:
        least, fitting = (
            plan.pages_per_sequence,
            (room - window_pages * plan.window_page_bytes) // plan.page_bytes,
        )
        pages = max(least, min(least * plan.max_sequences, fitting))
    return {"pages": pages, "slots": slots, "window_pages": window_pages, "table": 1}


def _window_pages(plan: LaunchPlan, room: int) -> int:
    """Short texts need one for each full page, but long ones need a quarter of the room for those."""
    each, all_pages = plan.window_pages_per_sequence, plan.max_sequences * plan.pages_per_sequence
    share = max(room * 3 // 4, room - all_pages * plan.page_bytes)
    fitting = min(share // plan.window_page_bytes, room // (plan.window_page_bytes + plan.page_bytes))
    return max(1 + each, min(_WINDOWS_A_SEQUENCE * each * plan.max_sequences, fitting))  # one is spare


def pool_bytes(plan: LaunchPlan, units: Mapping[str, int]) -> int:
    return sum(count * plan.unit_bytes(kind) for kind, count in units.items())


def bytes_beside_pages(plan: LaunchPlan, room: int) -> int:
    """What the other kinds of state take of `room`. The draft table counts as workspace."""
    return pool_bytes(plan, divide_pool(plan, room, 1)) - plan.page_bytes - plan.unit_bytes("table")
