"""Keys: hashes of all that an entry's content depends on."""

import functools
import importlib.metadata
import json
import os
import platform
from pathlib import Path

import xxhash

_PACKAGE = Path(__file__).parent.parent
_SOURCE_SUFFIXES = (".py", ".c", ".cuh")


def key_of(*parts: object) -> str:
    """The parts must be JSON values. The order of a dictionary's items counts."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


@functools.cache
def generator_key(*libraries: str) -> str:
    """Covers specc's own source, Python, and the versions of the named distributions. Imports none."""
    versions = {name: _version(name) for name in libraries}
    return key_of(_source_key(), platform.python_version(), platform.machine(), versions)


@functools.cache
def _source_key() -> str:
    files = sorted(
        Path(folder, name)
        for folder, _, names in os.walk(_PACKAGE, followlinks=True)
        for name in names
        if name.endswith(_SOURCE_SUFFIXES) and not name.startswith(".")
    )
    return key_of(
        {str(path.relative_to(_PACKAGE)): xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in files}
    )


def _version(distribution: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=distribution)), None)
