"""The cache's store: entries, damage, eviction, and writers that race or die."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

import specc
from specc import SpeccError, cache

A, B, C, D = map(cache.key_of, "abcd")


def add(key, size=100, label="a model"):
    return cache.get_or_build("artifacts", key, label, lambda path: (path / "file").write_bytes(b"x" * size))


def keys():
    return [each.key for each in cache.entries()]


def partial_entries(root):
    return list(root.glob("*/.specc-partial/*"))


def test_an_entry_is_built_once_and_listed():
    assert cache.find("artifacts", A) is None
    folder = add(A)
    assert cache.get_or_build("artifacts", A, "", pytest.fail) == folder == cache.find("artifacts", A)
    (entry,) = cache.entries()
    assert (entry.kind, entry.label, entry.bytes, entry.path) == ("artifacts", "a model", 100, folder)
    cache.discard("artifacts", A)
    assert cache.entries() == []


def test_a_failed_build_leaves_nothing(root):
    with pytest.raises(FileNotFoundError):
        cache.get_or_build("artifacts", A, "", lambda folder: (folder / "absent").read_text())
    assert cache.entries() == partial_entries(root) == []


@pytest.mark.parametrize("name", ["entry.json", "content/data"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_a_damaged_entry_is_replaced(name, damage):
    cache.write("kernels", A, "", b"code")
    damage(cache.find("kernels", A).parent / name)
    assert cache.read("kernels", A) is None
    cache.write("kernels", A, "", b"code")
    assert cache.read("kernels", A) == b"code"


def test_the_least_recently_used_go_first_and_the_newest_never(monkeypatch):
    monkeypatch.setenv("SPECC_CACHE_GB", "350e-9")
    for seconds, key in enumerate([A, B, C]):
        os.utime(add(key).parent, (seconds, seconds))
    cache.find("artifacts", A)
    add(D)
    assert set(keys()) == {A, C, D}
    add(B, size=1000)
    assert keys() == [B]


def test_a_write_under_the_limit_lists_no_entries(monkeypatch):
    add(A)
    monkeypatch.setattr("specc.cache.store.entries", pytest.fail)
    assert add(B).is_dir()


@pytest.mark.parametrize("text", ["lots", "-1", "nan", "inf"])
def test_a_bad_limit_is_refused_before_building(text, monkeypatch):
    monkeypatch.setenv("SPECC_CACHE_GB", text)
    with pytest.raises(SpeccError, match="SPECC_CACHE_GB"):
        cache.get_or_build("artifacts", A, "", pytest.fail)


def test_racing_builders_get_the_same_entry(root):
    barrier = Barrier(4, timeout=60)

    def race(number):
        def build(folder):
            (folder / "file").write_text(str(number))
            barrier.wait()

        return (cache.get_or_build("artifacts", A, "", build) / "file").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(race, range(4)))) == 1
    assert (keys(), partial_entries(root)) == ([A], [])


def test_a_writers_files_stay_while_it_lives_and_go_once_it_is_killed(root):
    program = (
        "from specc import cache\n"
        f"cache.get_or_build('artifacts', '{A}', '', lambda _: (print(flush=True), input()))"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1) as writer:
        writer.stdout.readline()
        cache.clear()
        assert len(partial_entries(root)) == 1
        writer.kill()
        writer.wait()
    cache.write("kernels", B, "", b"code")
    assert (keys(), partial_entries(root)) == ([B], [])


def test_clearing_spares_what_others_wrote(root):
    add(A)
    cache.write("captures", B, "", b"graph")
    theirs = [root / "notes.txt", root / "artifacts" / C / "model.bin"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert [each.key for each in cache.clear(["captures"])] == [B]
    assert [each.key for each in cache.clear()] == [A]
    assert {path for path in root.rglob("*") if path.is_file()} == {*theirs, root / ".specc-bytes"}


def test_an_unwritable_cache_stops_only_artifacts(root):
    root.write_text("a file where the folder should be")
    cache.write("kernels", A, "", b"code")
    assert cache.read("kernels", A) is None
    assert cache.clear() == []
    with pytest.raises(SpeccError, match=r"cannot write the cache .* SPECC_CACHE"):
        add(A)


def test_the_generators_key_follows_its_source_and_libraries_without_importing_them(tmp_path):
    shutil.copytree(Path(specc.__file__).parent, tmp_path / "specc")
    program = (
        "import sys; from specc import cache;"
        " print(cache.generator_key('torch', 'some-library'), 'torch' in sys.modules)"
    )

    def key():
        printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).split()
        assert printed[1] == "False"
        return printed[0]

    first = key()
    assert first == cache.generator_key("torch", "some-library")
    with (tmp_path / "specc/codegen/tvm/replay.c").open("a") as file:
        file.write("\n")
    second = key()
    (tmp_path / "some_library-2.dist-info").mkdir()
    (tmp_path / "some_library-2.dist-info/METADATA").write_text("Name: some-library\nVersion: 2\n")
    assert len({first, second, key()}) == 3
