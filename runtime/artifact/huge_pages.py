"""Kernels read mapped weights a few percent faster if the page cache holds them in huge pages."""

import mmap
from contextlib import suppress
from typing import BinaryIO

_HUGE_PAGES, _POPULATE_READ = 14, 22  # Linux's numbers


def cache_in_huge_pages(file: BinaryIO, size: int) -> None:
    """Before that many bytes are read or written, which would use small pages. Not every file system can."""
    before = file.tell() % mmap.PAGESIZE
    with suppress(OSError, ValueError), mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as region:
        region.madvise(_HUGE_PAGES)
        region.madvise(_POPULATE_READ, file.tell() - before, before + size)
