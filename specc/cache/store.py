"""Entries on disk, each of which appears and disappears by one rename.

    KIND/specc-KEY/entry.json   its label and size; the folder's time of modification is its last use
    KIND/specc-KEY/content/     what its builder wrote
    KIND/.specc-partial/*       entries being written or removed, each locked while its process lives
    .specc-bytes                at least the size of all entries, so that few writes have to list them

Nothing else under the root is ever changed.
"""

import fcntl
import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from specc.runtime.errors import SpeccError

KINDS = ("artifacts", "captures", "kernels")
DEFAULT_GIGABYTES = 50
FORMAT_VERSION = 1

_RECORD, _CONTENT, _DATA, _PARTIAL, _TOTAL = "entry.json", "content", "data", ".specc-partial", ".specc-bytes"
_ENTRY_NAME = re.compile(r"specc-([0-9a-f]{32})")
_CHECKSUM_BYTES = 8
_FILL_AFTER_EVICTION = 0.9  # of the limit, so that a full cache is not listed at every write


@dataclass(frozen=True)
class CacheEntry:
    kind: str
    key: str
    label: str
    bytes: int
    last_used: float  # seconds since the epoch
    path: Path  # its content


def root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (it never raises)
    return Path(os.environ.get("SPECC_CACHE") or Path(home, "specc")).absolute()


def size_limit() -> int:
    """In bytes."""
    text = os.environ.get("SPECC_CACHE_GB") or DEFAULT_GIGABYTES
    with suppress(ValueError):
        if 0 <= (limit := float(text) * 1e9) < math.inf:
            return int(limit)
    raise SpeccError(f"SPECC_CACHE_GB is {text!r}; set it to a number of gigabytes, such as 50")


def find(kind: str, key: str) -> Path | None:
    """The folder with an entry's content, if there is one. This counts as a use."""
    entry = _place(kind, key)
    if _record(entry) is None:
        return None
    with suppress(OSError):
        os.utime(entry)
    return entry / _CONTENT


def get_or_build(kind: str, key: str, label: str, build: Callable[[Path], object]) -> Path:
    """`build` fills or replaces an empty folder, which is then moved. Of two builders, the first done wins.

    The content is not checked here: a caller that finds it damaged calls `discard`, and asks again.
    """
    if found := find(kind, key):
        return found
    limit = size_limit()
    with _partial_entry(kind) as partial:
        build(partial / _CONTENT)
        with _writing():
            _publish(partial, _place(kind, key), label, limit)
    return _place(kind, key) / _CONTENT


def read(kind: str, key: str) -> bytes | None:
    """What `write` stored, unless it is missing or damaged."""
    if folder := find(kind, key):
        with suppress(OSError):
            stored = (folder / _DATA).read_bytes()
            if stored[:_CHECKSUM_BYTES] == xxhash.xxh3_64_digest(data := stored[_CHECKSUM_BYTES:]):
                return data
        with suppress(SpeccError):
            discard(kind, key)
    return None


def write(kind: str, key: str, label: str, data: bytes, replace: bool = False) -> None:
    """Stores something small with a checksum. Does nothing where the cache cannot be written."""
    size_limit()  # a bad setting is reported all the same
    with suppress(OSError, SpeccError):
        if replace:
            discard(kind, key)
        stored = xxhash.xxh3_64_digest(data) + data
        get_or_build(kind, key, label, lambda folder: (folder / _DATA).write_bytes(stored))


def discard(kind: str, key: str) -> None:
    with _writing():
        _retire(_place(kind, key))
        _remove_leftovers()


def entries(kinds: Sequence[str] = KINDS) -> list[CacheEntry]:
    """The most recently used come first."""
    found = []
    for kind in kinds:
        for entry in _children(root() / kind):
            if name := _ENTRY_NAME.fullmatch(entry.name):
                with suppress(OSError):  # another process has just removed it
                    label, size = _record(entry) or ("(damaged)", _size(entry))
                    used = entry.stat().st_mtime
                    found.append(CacheEntry(kind, name[1], label, size, used, entry / _CONTENT))
    return sorted(found, key=lambda each: -each.last_used)


def clear(kinds: Sequence[str] = KINDS) -> list[CacheEntry]:
    """Returns the entries that it removed. Those still being built are left to their builders."""
    removed = entries(kinds)
    with _writing():
        for each in removed:
            _retire(each.path.parent)
        _remove_leftovers()
    return removed


def _place(kind: str, key: str) -> Path:
    if kind not in KINDS or not _ENTRY_NAME.fullmatch(name := f"specc-{key}"):
        raise ValueError(f"an entry needs one of {KINDS} and a key from key_of, not {kind!r} and {key!r}")
    return root() / kind / name


def _record(entry: Path) -> tuple[str, int] | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads((entry / _RECORD).read_bytes())
        if record["format_version"] == FORMAT_VERSION and (entry / _CONTENT).is_dir():
            return str(record["label"]), int(record["bytes"])
    return None


@contextmanager
def _partial_entry(kind: str) -> Iterator[Path]:
    with ExitStack() as stack:
        with _writing():
            root().mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds native code
            _remove_leftovers()
            with _lock(root()):  # or another process could take it for a leftover
                partial = _fresh_partial(root() / kind)
                (partial / _CONTENT).mkdir(parents=True)
                stack.enter_context(_lock(partial))
        stack.callback(shutil.rmtree, partial, ignore_errors=True)
        yield partial


def _publish(partial: Path, entry: Path, label: str, limit: int) -> None:
    record = {"format_version": FORMAT_VERSION, "label": label, "bytes": (size := _size(partial))}
    (partial / _RECORD).write_text(json.dumps(record))
    with _lock(root()):
        if _record(entry) is not None:
            return
        _retire(entry)  # a damaged one
        _make_room(size, limit)
        partial.rename(entry)
    _remove_leftovers()


def _make_room(size: int, limit: int) -> None:
    """Evicts the least recently used entries. One that exceeds the limit by itself is kept alone."""
    total = limit + 1
    with suppress(OSError, ValueError):
        total = int((root() / _TOTAL).read_text()) + size
    if total > limit:
        kept = entries()
        total = sum(each.bytes for each in kept) + size
        target = limit * _FILL_AFTER_EVICTION if total > limit else limit
        while kept and total > target:
            _retire((oldest := kept.pop()).path.parent)
            total -= oldest.bytes
    (root() / _TOTAL).write_text(str(total))


def _retire(entry: Path) -> None:
    """Turns it into a leftover."""
    with suppress(FileNotFoundError):
        entry.lstat()
        entry.rename(_fresh_partial(entry.parent))


def _fresh_partial(kind_folder: Path) -> Path:
    (kind_folder / _PARTIAL).mkdir(parents=True, exist_ok=True)
    return kind_folder / _PARTIAL / secrets.token_hex(8)


def _remove_leftovers() -> None:
    for path in [path for kind in KINDS for path in _children(root() / kind / _PARTIAL)]:
        with suppress(OSError), ExitStack() as stack:
            with _lock(root()):
                is_abandoned = stack.enter_context(_lock(path, wait=False))
            if is_abandoned:
                shutil.rmtree(path)


def _children(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []


def _size(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


@contextmanager
def _lock(folder: Path, wait: bool = True) -> Iterator[bool]:
    """A lock that dies with its process. Yields False if it is taken or the disk has no locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        is_held = False
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_held = True
        yield is_held
    finally:
        os.close(descriptor)


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpeccError(
            f"cannot write the cache in {root()}: {error.strerror}; set SPECC_CACHE to another folder"
        ) from error
