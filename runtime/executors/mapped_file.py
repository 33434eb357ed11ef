"""A memory-mapped file that notices being overwritten, and whose truncation does not end the process."""

import ctypes
import mmap
import os
import signal
import threading
import weakref
from functools import cache
from typing import BinaryIO

import numpy as np

from specc.runtime.artifact.huge_pages import cache_in_huge_pages
from specc.runtime.errors import SpeccError
from specc.runtime.executors.machine import memory_bytes

_LIBC = ctypes.CDLL(None)
_MAP_FIXED = 0x10
# A signal's handler serves the whole process.
_OPEN: weakref.WeakSet["MappedFile"] = weakref.WeakSet()
_EARLIER_ACTION = ctypes.create_string_buffer(512)  # room for a `struct sigaction`


class MappedFile:
    """What was read from `data` counts only if `require_unchanged` passes afterwards."""

    def __init__(self, file: BinaryIO) -> None:
        self._name, self._descriptor = file.name, os.dup(file.fileno())
        self._close_descriptor = weakref.finalize(self, os.close, self._descriptor)
        self._version, flags = self._current_version(), mmap.MAP_SHARED
        # A larger file is read where it is used, which is little of a table of n-gram embeddings.
        if (size := os.fstat(self._descriptor).st_size) <= memory_bytes():
            cache_in_huge_pages(file, size)
            flags |= getattr(mmap, "MAP_POPULATE", 0)
        self.data = np.frombuffer(mmap.mmap(self._descriptor, 0, flags=flags, prot=mmap.PROT_READ), np.uint8)
        self._rescued_threads: set[int] = set()
        _handle_bus_errors()
        _OPEN.add(self)

    def require_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise SpeccError(
                f"{self._name} was overwritten while in use; load it again, and replace artifacts by renaming"
            )

    def close(self) -> None:
        _OPEN.discard(self)
        self._close_descriptor()
        self.data = np.empty(0, np.uint8)

    def rescue(self, thread: int) -> bool:
        """If the file has changed, zeros take its place. A thread that faults again has another cause."""
        if self._current_version() == self._version or thread in self._rescued_threads:
            return False
        self._rescued_threads.add(thread)
        start, size = ctypes.c_void_p(self.data.ctypes.data), ctypes.c_size_t(len(self.data))
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        _LIBC.mmap(start, size, mmap.PROT_READ, flags, -1, ctypes.c_long(0))
        return True

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_bus_error(number: int) -> None:
    """Runs on the thread that read past a file's end, which then reads again.

    Python's own handlers run too late for that. This one may take the GIL, since a kernel holds no lock.
    """
    if not sum(each.rescue(threading.get_ident()) for each in list(_OPEN)):
        _LIBC.sigaction(number, _EARLIER_ACTION, None)
        signal.raise_signal(number)


@cache
def _handle_bus_errors() -> None:
    _LIBC.sigaction(signal.SIGBUS, None, _EARLIER_ACTION)
    _LIBC.signal(signal.SIGBUS, _on_bus_error)
