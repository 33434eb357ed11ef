"""Writing and reading manifest.json, with the checksums that vouch for it and for every other file."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from specc.runtime.artifact.checksums import chunk_checksums
from specc.runtime.artifact.manifest import FORMAT_VERSION, MANIFEST, FileRecord, Manifest
from specc.runtime.artifact.records import to_json
from specc.runtime.errors import SpeccError

_SIGNATURE = re.compile(rb'"format"\s*:\s*"specc-artifact"|"specc_version"\s*:')
_MAX_MANIFEST_BYTES = 64 << 20


def seal(folder: Path, manifest: Manifest) -> None:
    """Record every file now in `folder`, write the manifest, and flush it all to disk."""
    contents = sorted(path for path in folder.rglob("*") if path != folder / MANIFEST)
    files = {path.relative_to(folder).as_posix(): file_record(path) for path in contents if path.is_file()}
    sealed = json.loads(to_json(replace(manifest, files=files)))
    sealed["checksum"] = _checksum(sealed)
    (folder / MANIFEST).write_text(json.dumps(sealed, indent=1) + "\n", encoding="utf-8")
    for path in [*contents, folder / MANIFEST, folder]:
        flush_to_disk(path)


def file_record(path: Path) -> FileRecord:
    return FileRecord(path.stat().st_size, tuple(chunk_checksums(path)))


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest as it is stored, once its version and its own checksum are found good."""
    if (folder / MANIFEST).stat().st_size > _MAX_MANIFEST_BYTES:
        raise damaged(folder, f"{MANIFEST} is over {_MAX_MANIFEST_BYTES >> 20} MiB")
    try:
        manifest = json.loads(_manifest_bytes(folder))
    except (ValueError, RecursionError):
        raise damaged(folder, f"{MANIFEST} is not valid JSON") from None
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise SpeccError(
            f"{folder} was made by a newer specc (artifact format {version}; this one reads up to "
            f"{FORMAT_VERSION}); upgrade specc or compile it again"
        )
    if version not in (1, FORMAT_VERSION) or manifest.get("checksum") != _checksum(manifest):
        raise damaged(folder, f"{MANIFEST} does not match its checksum")
    return manifest


def is_artifact(folder: Path) -> bool:
    """Whether specc wrote this folder, however damaged or new it may be."""
    return (folder / MANIFEST).is_file() and _SIGNATURE.search(_manifest_bytes(folder)) is not None


def listed_files(folder: Path) -> set[str] | None:
    """The files that specc itself put in an artifact, or None if the manifest no longer says."""
    with suppress(OSError, ValueError, RecursionError, LookupError, TypeError):
        return {MANIFEST, *json.loads(_manifest_bytes(folder))["files"]}
    return None


def damaged(folder: Path, cause: str) -> SpeccError:
    return SpeccError(f"the artifact {folder} is damaged: {short_line(cause)}; copy or compile it again")


def short_line(text: object) -> str:
    """For a message that quotes a damaged file."""
    return " ".join(str(text)[:500].split())


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _manifest_bytes(folder: Path) -> bytes:
    with (folder / MANIFEST).open("rb") as file:
        return file.read(_MAX_MANIFEST_BYTES)


def _checksum(manifest: dict[str, Any]) -> str:
    body = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
