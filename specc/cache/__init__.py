"""The disk cache of artifacts, captures and kernels. Imports neither torch nor the compiler."""

from specc.cache.keys import generator_key, key_of
from specc.cache.store import (
    KINDS,
    CacheEntry,
    clear,
    discard,
    entries,
    find,
    get_or_build,
    read,
    root,
    size_limit,
    write,
)

__all__ = [
    "KINDS",
    "CacheEntry",
    "clear",
    "discard",
    "entries",
    "find",
    "generator_key",
    "get_or_build",
    "key_of",
    "read",
    "root",
    "size_limit",
    "write",
]
