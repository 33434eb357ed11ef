"""Checksums of large files, a chunk at a time so that all cores can share one file."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from specc.runtime.artifact.huge_pages import cache_in_huge_pages

CHUNK_BYTES = 64 << 20
# Small enough to stay in L2 between the read and the hash. Hashing a mapping would risk SIGBUS.
_READ_BYTES = 256 << 10
_MAX_THREADS = 16


def chunk_checksums(path: Path) -> list[str]:
    """The XXH3-64 of each CHUNK_BYTES of the file, in order."""
    starts = range(0, path.stat().st_size, CHUNK_BYTES)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        return list(pool.map(lambda start: _checksum(path, start), starts))


def _checksum(path: Path, start: int) -> str:
    digest = xxhash.xxh3_64()
    buffer = memoryview(bytearray(_READ_BYTES))
    left = CHUNK_BYTES
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        cache_in_huge_pages(file, CHUNK_BYTES)
        while left and (count := file.readinto(buffer[:left])):
            digest.update(buffer[:count])
            left -= count
    return digest.hexdigest()
