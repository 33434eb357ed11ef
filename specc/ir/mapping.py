"""Files as memory for tensors."""

import mmap
import sys
from pathlib import Path

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


def map_file(path: Path) -> mmap.mmap:
    """Copy-on-write, as torch needs. Nothing is reserved for copies, so the file may exceed memory."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
