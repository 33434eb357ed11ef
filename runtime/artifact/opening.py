"""Opening an artifact. It holds native code, so no byte is used before all are checked."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specc.runtime.artifact.checksums import chunk_checksums
from specc.runtime.artifact.manifest import MANIFEST, damaged, is_artifact, read_manifest
from specc.runtime.artifact.staging import restore_previous
from specc.runtime.errors import SpeccError


@dataclass(frozen=True)
class Artifact:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def unsealed(cls, folder: Path, manifest: dict[str, Any]) -> "Artifact":
        """One that this process has just written."""
        return cls(folder, manifest | {"files": [path.name for path in folder.iterdir()]})


def open_artifact(path: str | os.PathLike[str]) -> Artifact:
    """Check every file against the manifest. The result's path is absolute."""
    folder = Path(path).expanduser()
    try:
        _require_artifact(folder)
        manifest = read_manifest(folder)
        for name, record in manifest["files"].items():
            _check_file(folder, name, record)
    except OSError as error:
        raise SpeccError(f"cannot read {error.filename or folder}: {error.strerror}") from error
    return Artifact(folder.resolve(), manifest)


def _require_artifact(folder: Path) -> None:
    if not folder.exists() and not restore_previous(folder):
        raise SpeccError(f"no artifact at {folder}: it does not exist; make one with `specc compile MODEL`")
    if not folder.is_dir():
        raise SpeccError(f"{folder} is a file, not a specc artifact; give the folder `specc compile` wrote")
    if is_artifact(folder):
        return
    if (folder / MANIFEST).exists():
        raise SpeccError(f"{folder} is not a specc artifact, or its {MANIFEST} is damaged; compile it again")
    if (folder / "config.json").exists():
        raise SpeccError(f"{folder} is a model, not a specc artifact; run `specc compile {folder}` first")
    raise SpeccError(f"{folder} is not a specc artifact: it has no {MANIFEST}; make one with `specc compile`")


def _check_file(folder: Path, name: str, record: dict[str, Any]) -> None:
    path = folder / name
    if not path.is_file():
        raise damaged(folder, f"{name} is missing")
    if (size := path.stat().st_size) != record["size"]:
        raise damaged(folder, f"{name} has {size} bytes instead of {record['size']}")
    if chunk_checksums(path) != record["xxh3"]:
        raise damaged(folder, f"{name} does not match its checksum")
