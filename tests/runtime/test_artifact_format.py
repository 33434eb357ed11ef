import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from scripted import seal_as

from specc.runtime.artifact import checksums, open_artifact, opening, staged, staging
from specc.runtime.errors import SpeccError


def write(output, label="old", **files):
    with staged(output) as folder:
        (folder / "code").mkdir()
        (folder / "code/round.so").write_text(label)
        (folder / "weights.bin").write_bytes(bytes(range(256)) * 4)
        for name, text in files.items():
            (folder / name).write_text(text)
        seal_as(folder, label)


def label(output):
    return open_artifact(output).metadata.target.name


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def artifact(tmp_path):
    write(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture(params=["exchange", "two renames"])
def either_swap(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(staging, "_exchange", lambda first, second: False)


def test_an_artifact_opens_after_being_moved(artifact):
    moved = artifact.rename(artifact.with_name("elsewhere"))
    manifest = open_artifact(str(moved)).manifest
    assert (manifest["target"]["name"], manifest["format_version"]) == ("old", 2)
    assert manifest["files"]["weights.bin"]["size"] == 1024


def test_permissions_follow_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        write(tmp_path / "model")
    finally:
        os.umask(before)
    assert (tmp_path / "model").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize("offset", [0, 299, 300, 1023])
def test_a_changed_byte_is_found_in_any_chunk(tmp_path, monkeypatch, offset):
    monkeypatch.setattr(checksums, "CHUNK_BYTES", 300)
    write(tmp_path / "model")
    weights = tmp_path / "model/weights.bin"
    data = bytearray(weights.read_bytes())
    data[offset] ^= 1
    weights.write_bytes(data)
    with pytest.raises(SpeccError, match=r"damaged: weights\.bin does not match"):
        open_artifact(tmp_path / "model")


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda folder: (folder / "code/round.so").unlink(), "round.so is missing"),
        (lambda folder: os.truncate(folder / "weights.bin", 10), "10 bytes instead of 1024"),
        (lambda folder: os.truncate(folder / "manifest.json", 60), "not valid JSON"),
        (lambda folder: edit_manifest(folder, end_ids=[3]), "manifest.json does not match"),
        (lambda folder: edit_manifest(folder, format_version=3), "newer specc"),
    ],
)
def test_a_damaged_or_newer_artifact_is_refused_but_can_be_replaced(artifact, harm, message):
    harm(artifact)
    (artifact / "notes.txt").write_text("mine")
    with pytest.raises(SpeccError, match=message):
        open_artifact(artifact)
    write(artifact, "new")
    assert label(artifact) == "new"
    assert names(artifact) == ["code", "manifest.json", "notes.txt", "program.json", "weights.bin"]


@pytest.mark.parametrize(
    ("file", "opened", "message"),
    [
        ("other", "missing", "does not exist"),
        ("other", "other", "is a file"),
        ("other", ".", "has no manifest.json"),
        ("config.json", ".", "is a model"),
        ("manifest.json", ".", "not a specc artifact, or its manifest.json is damaged"),
    ],
)
def test_what_is_not_an_artifact_is_named(tmp_path, file, opened, message):
    (tmp_path / file).write_text("{}")
    with pytest.raises(SpeccError, match=message):
        open_artifact(tmp_path / opened)


@pytest.mark.parametrize("output", [".", "manifest.json"])
def test_other_peoples_files_are_never_replaced(tmp_path, output):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(SpeccError, match="not a specc artifact"), staged(tmp_path / output):
        pytest.fail("the refusal must come before the work")
    assert names(tmp_path) == ["manifest.json"]


def test_a_folder_that_appears_during_the_compile_is_not_replaced(tmp_path):
    with pytest.raises(SpeccError, match="not a specc artifact"), staged(tmp_path / "model") as folder:
        seal_as(folder)
        (tmp_path / "model/photos").mkdir(parents=True)
    assert names(tmp_path / "model") == ["photos"]


def test_the_current_folder_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SpeccError, match="current folder"):
        write(Path())


def test_an_empty_folder_behind_a_link_is_filled(tmp_path, either_swap):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert label(tmp_path / "real") == "old"
    assert names(tmp_path) == ["link", "real"]


def test_replacing_keeps_the_users_files_and_drops_ours(tmp_path, either_swap):
    output = tmp_path / "model"
    write(output, stale="ours")
    (output / "results").mkdir()
    for name in ["results/run.json", "code/notes.txt", "clash"]:
        (output / name).write_text("mine")
    write(output, "new", clash="ours")
    assert label(output) == "new"
    for name in ["results/run.json", "code/notes.txt", "clash.kept"]:
        assert (output / name).read_text() == "mine"
    assert not (output / "stale").exists()
    assert names(tmp_path) == ["model"]


def test_a_full_disk_is_one_line_and_harms_nothing(artifact):
    with pytest.raises(SpeccError, match=r"No space left.*free some space"), staged(artifact):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert label(artifact) == "old"
    assert names(artifact.parent) == ["model"]


def test_an_unwritable_place_is_one_line(artifact):
    with pytest.raises(SpeccError, match=r"cannot write .* is a file"):
        write(artifact / "weights.bin/model")


def test_an_unsealed_folder_is_not_swapped_in(artifact):
    with pytest.raises(RuntimeError, match="sealed"), staged(artifact):
        pass
    assert label(artifact) == "old"


def test_a_live_compile_is_left_alone(artifact):
    with staged(artifact) as slow:
        write(artifact, "quick")
        seal_as(slow, "slow")
    assert label(artifact) == "slow"


KILLED_WRITER = """
import os, signal, sys
from pathlib import Path
from specc.runtime.artifact import staged, staging
from scripted import seal_as

def die(*args):
    os.kill(os.getpid(), signal.SIGKILL)

output, moment = Path(sys.argv[1]), sys.argv[2]
with staged(output) as folder:
    seal_as(folder, "killed")
    if moment == "writing":
        die()
    elif moment == "before the exchange":
        staging._exchange = die
    elif moment == "between two renames":
        staging._exchange = lambda *_: die(output.rename(staging._fresh_sibling(output, "previous")))
    else:
        staging._rescue_user_files = die
"""


@pytest.mark.parametrize(
    ("moment", "survivor"),
    [("writing", "old"), ("before the exchange", "old"), ("between two renames", "old"), ("after", "killed")],
)
def test_a_killed_writer_leaves_a_whole_artifact(artifact, moment, survivor):
    (artifact / "notes.txt").write_text("mine")
    writer = subprocess.run(
        [sys.executable, "-c", KILLED_WRITER, artifact, moment],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert writer.returncode == -signal.SIGKILL
    assert label(artifact) == survivor
    write(artifact, "new")
    assert (artifact / "notes.txt").read_text() == "mine"
    assert names(artifact.parent) == ["model"]


def test_cached_weights_are_hashed_only_once_they_have_been_touched(tmp_path, monkeypatch):
    write(folder := tmp_path / "cached")
    hashed = []
    weights, sealed = folder / "weights.bin", folder / "manifest.json"
    monkeypatch.setattr(
        opening, "chunk_checksums", lambda x: (hashed.append(x), checksums.chunk_checksums(x))[1]
    )
    os.utime(sealed, ns=(0, weights.stat().st_ctime_ns + 1))
    open_artifact(folder, is_cached=True)
    assert hashed and weights not in hashed
    open_artifact(folder)
    assert weights in hashed
    while weights.stat().st_ctime_ns < sealed.stat().st_mtime_ns:  # the clock of files moves in steps
        weights.write_bytes(b"?" * weights.stat().st_size)
    with pytest.raises(SpeccError, match=r"weights\.bin does not match"):
        open_artifact(folder, is_cached=True)
