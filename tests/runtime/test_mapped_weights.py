"""A bus error ends the process, so each test of one runs in a process of its own."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from specc.runtime.executors import mapped_file

TRUNCATED_IN_A_ROUND = """
import os, sys, specc
from specc.runtime.executors import cpu
cpu._MOST_COPIED_BYTES = 0
model = specc.load(sys.argv[1], threads=3)
library = model._engine.rounds.executor._library
replay = library.specc_replay
library.specc_replay = lambda *given: os.truncate(model.artifact.path / "weights.bin", 0) or replay(*given)
try:
    model.generate(list(range(40)), draft_tokens=0)
except specc.SpeccError as error:
    sys.exit(str(error))
"""
ANOTHER_FILE_TRUNCATED = """
import mmap, resource, sys
from specc.runtime.executors.mapped_file import MappedFile
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
ours, other = (open(f"{sys.argv[1]}/{name}", "r+b") for name in ("weights.bin", "program.json"))
mapped, data = MappedFile(ours), mmap.mmap(other.fileno(), 0)
ours.truncate(0), other.truncate(0)
data[0]
"""


@pytest.mark.parametrize(
    ("program", "status", "said"),
    [
        (TRUNCATED_IN_A_ROUND, 1, "weights.bin was overwritten while in use"),
        (ANOTHER_FILE_TRUNCATED, -signal.SIGBUS, ""),
    ],
    ids=["the weights", "another file"],
)
@pytest.mark.slow
def test_only_truncated_weights_are_an_error_and_not_a_crash(half_right, tmp_path, program, status, said):
    copy = shutil.copytree(half_right.artifact.path, tmp_path / "copy")
    done = subprocess.run([sys.executable, "-c", program, copy], capture_output=True, text=True, timeout=60)
    assert done.returncode == status and said in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(("memory", "resident"), [(1 << 20, 1024), (1 << 19, 0)])
def test_a_file_is_read_at_once_only_if_it_fits_in_memory(tmp_path, monkeypatch, memory, resident):
    monkeypatch.setattr(mapped_file, "memory_bytes", lambda: memory)
    (path := tmp_path / "weights.bin").write_bytes(bytes(1 << 20))
    with path.open("rb") as file:
        mapped = mapped_file.MappedFile(file)
    found = re.search(
        rf"{re.escape(str(path))}\n.*?Rss: +(\d+) kB", Path("/proc/self/smaps").read_text(), re.S
    )
    mapped.close()
    assert int(found[1]) == resident
