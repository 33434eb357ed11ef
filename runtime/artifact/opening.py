"""Opening an artifact. It holds native code, so no byte of that is used before it is checked."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specc.runtime.artifact.checksums import chunk_checksums
from specc.runtime.artifact.consistency import check_plan, files_used_by
from specc.runtime.artifact.manifest import MANIFEST, WEIGHTS_FILE, FileRecord, Manifest
from specc.runtime.artifact.plan import PLAN_FILE, AnyPlan, plan_from_json
from specc.runtime.artifact.records import RecordError, from_json, to_json
from specc.runtime.artifact.sealing import damaged, is_artifact, read_manifest, short_line
from specc.runtime.artifact.staging import restore_previous
from specc.runtime.artifact.upgrade import upgrade_format_1
from specc.runtime.errors import SpeccError


@dataclass(frozen=True)
class Artifact:
    path: Path
    metadata: Manifest
    plan: AnyPlan
    manifest: dict[str, Any]  # `metadata` as it is stored, which `specc inspect --json` prints

    @classmethod
    def unsealed(cls, folder: Path, metadata: Manifest) -> "Artifact":
        """One that this process has just written. It has no checksums."""
        files = {path.name: FileRecord(path.stat().st_size, ()) for path in folder.iterdir()}
        metadata, plan = replace(metadata, files=files), json.loads((folder / PLAN_FILE).read_bytes())
        return cls(folder, metadata, plan_from_json(plan), json.loads(to_json(metadata)))


def open_artifact(path: str | os.PathLike[str], *, is_cached: bool = False) -> Artifact:
    """Check every file against the manifest. The result's path is absolute.

    A cached one was sealed where it lies, so its weights are read only if they have been touched since.
    """
    folder = Path(path).expanduser()
    try:
        _require_artifact(folder)
        manifest = stored = read_manifest(folder)
        with _reading(folder, MANIFEST):
            for name, record in stored["files"].items():
                _check_file(folder, name, record, is_cached and name == WEIGHTS_FILE)
        with _reading(folder, PLAN_FILE):
            plan = json.loads((folder / PLAN_FILE).read_bytes())
            if stored["format_version"] == 1:
                manifest, plan = upgrade_format_1(stored, plan)
            check_plan(plan := plan_from_json(plan))
        if unchecked := files_used_by(plan).difference(stored["files"]):
            raise damaged(folder, f"{MANIFEST} does not list {min(unchecked)}")
        with _reading(folder, MANIFEST):
            return Artifact(folder.resolve(), from_json(Manifest, manifest), plan, stored)
    except OSError as error:
        raise SpeccError(f"cannot read {short_line(error.filename or folder)}: {error.strerror}") from error


@contextmanager
def _reading(folder: Path, name: str) -> Iterator[None]:
    """For a file that matches its checksum, and yet does not hold what specc writes."""
    try:
        yield
    except RecordError as error:
        raise damaged(folder, f"in {name}, {error}") from None
    except (OSError, SpeccError):
        raise
    except Exception as error:  # an upgrade reads JSON whose shape nothing has checked yet
        raise damaged(folder, f"{name} is malformed") from error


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


def _check_file(folder: Path, name: str, record: dict[str, Any], trusts_time: bool) -> None:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise damaged(folder, f"{name} is outside its folder")
    path = folder / name
    if not path.is_file():
        raise damaged(folder, f"{name} is missing")
    if (size := path.stat().st_size) != record["size"]:
        raise damaged(folder, f"{name} has {size} bytes instead of {record['size']}")
    is_untouched = trusts_time and path.stat().st_ctime_ns < (folder / MANIFEST).stat().st_mtime_ns
    if not is_untouched and chunk_checksums(path) != record["xxh3"]:
        raise damaged(folder, f"{name} does not match its checksum")
