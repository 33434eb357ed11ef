"""A manifest and a plan whose checksums match are refused, or else can be shown and laid out in memory.

Every other file is a stand-in, and no executor is made, so nothing that a plan names is ever run.
"""

import io
import json
import shutil
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import xxhash

import specc
from fuzz.cases import UNDAMAGED, Case, damaged, unless_refused
from specc.cli.inspect import summary_fields
from specc.cli.terminal import write_fields, write_json
from specc.runtime.artifact import MANIFEST, PLAN_FILE, Artifact, open_artifact
from specc.runtime.artifact.plan import CpuPlan, GpuPlan, plan_from_json
from specc.runtime.artifact.records import to_json
from specc.runtime.artifact.sealing import _checksum
from specc.runtime.executors.memory import Memory

WORDS = ("cpu", "gpu", "torch", "../outside", "/", "unlisted", "log", "step", "float32", "int32", "O", "V0")
_RELEASED = Path(__file__).parents[1] / "tests" / "released"
_STAND_IN = b"stand-in"


def seeds(scratch: Path) -> list[Case]:
    """Format 1 as it was released, its upgrades, and a CPU artifact that is compiled now."""
    for name in ("5b3c179.tar.xz", "5b3c179-torch.tar.xz"):
        shutil.unpack_archive(_RELEASED / name, scratch)
    specc.compile(scratch / "target", output=scratch / "cpu", fusion="looped", threads=1).close()
    cases = []
    for name in ("cpu", "cuda-tvm", "dflash"):
        artifact = open_artifact(scratch / name)
        stored = artifact.manifest, json.loads((artifact.path / PLAN_FILE).read_bytes())
        current = json.loads(to_json(artifact.metadata)) | {"format_version": 2}
        for manifest, plan in [stored, (current, json.loads(to_json(artifact.plan)))][: 1 + (name != "cpu")]:
            if name != "dflash" or manifest is current:  # upgrading a torch plan follows it step by step
                plan["entries"] = {entry: launches[:2] for entry, launches in plan["entries"].items()}
            manifest["files"] = {file: _record(_STAND_IN) for file in manifest["files"]}
            cases.append({"manifest": manifest, "plan": plan, **UNDAMAGED})
    (scratch / "artifact").mkdir()
    for file in {"../outside", "unlisted", *(file for each in cases for file in each["manifest"]["files"])}:
        (scratch / "artifact" / file).write_bytes(_STAND_IN)
    return cases


def check(case: Case, scratch: Path) -> bool:
    folder, manifest, plan = scratch / "artifact", case["manifest"], json.dumps(case["plan"]).encode()
    _rewrite(folder / PLAN_FILE, plan := damaged(plan, case))
    if isinstance(manifest.get("files"), dict) and PLAN_FILE in manifest["files"]:
        manifest = manifest | {"files": manifest["files"] | {PLAN_FILE: _record(plan)}}
    _rewrite(folder / MANIFEST, json.dumps(manifest | {"checksum": _checksum(manifest)}).encode())
    if artifact := unless_refused(open_artifact, folder):
        _check_opened(artifact)
    return artifact is not None


def _check_opened(artifact: Artifact) -> None:
    plan, files = artifact.plan, artifact.metadata.files
    assert to_json(plan_from_json(json.loads(written := to_json(plan)))) == written
    used = [PLAN_FILE, *([plan.library] if isinstance(plan, CpuPlan) else [])]
    used += [each.file for each in plan.kernels.values()] if isinstance(plan, GpuPlan) else []
    assert set(used) <= set(files), "a file would be used unchecked"
    assert all((artifact.path / each).resolve().is_relative_to(artifact.path) for each in files)
    assert all(entry in plan.entries for schedule in plan.schedules.values() for entry in schedule)
    with redirect_stdout(io.StringIO()):
        write_fields(summary_fields(artifact))
        write_json(artifact.manifest)
    if plan.schedules and (memory := unless_refused(Memory, plan)):
        for name, view in memory.buffers.items():
            assert view.shape == (plan.buffers[name].capacity, plan.buffers[name].width)
        assert min(plan.max_sequences, plan.max_rows, plan.max_scored, plan.max_drafts + 1) > 0


def _record(data: bytes) -> dict[str, Any]:
    return {"size": len(data), "xxh3": [xxhash.xxh3_64_hexdigest(data)]}


def _rewrite(path: Path, data: bytes) -> None:
    path.unlink(missing_ok=True)  # a file system may flush a file that is truncated and written again
    path.write_bytes(data)
