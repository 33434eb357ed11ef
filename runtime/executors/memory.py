"""The arena and the page pool that a program runs in. The system backs them only where they are touched."""

import mmap
import sys
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specc.runtime.artifact.plan import LaunchPlan
from specc.runtime.errors import SpeccError
from specc.runtime.executors.machine import memory_bytes

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
OVERREAD = 4096  # kernels read whole vectors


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
    """`buffers` are typed views at their full capacity. `state` is bytes, a row for each page."""

    def __init__(
        self,
        plan: LaunchPlan,
        pages: int | None = None,
        refresh: Callable[[int, int], None] | None = None,
    ) -> None:
        self._plan, self._refresh = plan, refresh
        self.pages = pages or affordable_pages(plan, memory_bytes() // 2)
        self.arena = allocate(plan.arena_bytes)
        self.pool = allocate(0 if refresh else self.pages * plan.page_bytes)  # a GPU keeps its own
        self.counts = {name: self.arena[at : at + 4].view(np.int32) for name, at in plan.counts.items()}
        self.buffers: dict[str, NDArray[Any]] = {}
        self._flat: dict[str, tuple[Any, int]] = {}
        self._counts = {name: each.data for name, each in self.counts.items()}
        for name, entry in plan.buffers.items():
            flat = self.arena[entry.offset :][: entry.capacity * entry.pitch * 4]
            self.buffers[name] = flat.view(entry.dtype).reshape(-1, entry.pitch)[:, : entry.width]
            self._flat[name] = flat.view(entry.dtype).data, entry.pitch
        starts = [entry.offset * self.pages for entry in plan.state.values()]
        arrays = np.split(self.pool[:-OVERREAD], starts)[1:]
        self.state = {
            name: each.reshape(self.pages, len(each) // self.pages)
            for name, each in zip(plan.state, arrays, strict=True)
        }

    def put(self, name: str, row: int, values: Sequence[float]) -> None:
        """From the start of a row on. A round leaves the caches cold, and then numpy's indexing is slow."""
        flat, pitch = self._flat[name]
        flat[row * pitch : row * pitch + len(values)] = array(flat.format, values)

    def get(self, name: str, row: int, count: int) -> list[Any]:
        flat, pitch = self._flat[name]
        return flat[row * pitch : row * pitch + count].tolist()

    def set_count(self, extent: str, count: int) -> None:
        self._counts[extent][0] = count

    def live(self, name: str) -> NDArray[Any]:
        """The rows of a buffer that the last round used."""
        count = int(self.counts[str(self._plan.buffers[name].extent)][0])
        if self._refresh and count:  # the true arena is on a GPU
            self._refresh(start := self.end_of(name, 0), self.end_of(name, count) - start)
        return self.buffers[name][:count]

    def end_of(self, name: str, rows: int) -> int:
        """Where a buffer's first rows end, in the arena."""
        entry = self._plan.buffers[name]
        return entry.offset + 4 * rows * entry.pitch


def affordable_pages(plan: LaunchPlan, room: int) -> int:
    """A full context for every sequence if `room` holds that, and never less than one."""
    least = plan.pages_per_sequence
    return max(least, min(least * plan.max_sequences, room // plan.page_bytes))
