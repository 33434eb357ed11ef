"""Moves the draft table between a loaded program and an artifact's file, which lists the entries in use."""

import numpy as np
from numpy.typing import NDArray

from specc.runtime.artifact import Artifact
from specc.runtime.artifact.manifest import DRAFT_TABLE_FILE, DRAFT_TABLE_VERSION
from specc.runtime.artifact.sealing import damaged
from specc.runtime.artifact.tables import DRAFT_TABLE, ENTRY_WIDTH, Entry
from specc.runtime.engine.rounds import Rounds
from specc.runtime.errors import SpeccError
from specc.runtime.executors.gpu.executor import GpuExecutor

_STORED = np.dtype("<i4")  # a row of the file is an entry's number, and then the entry


def table_contents(rounds: Rounds) -> bytes:
    table = _host_copy(rounds)
    if isinstance(rounds.executor, GpuExecutor):
        rounds.executor.copy_state(DRAFT_TABLE, table, to_device=False)
    used = np.flatnonzero(table[:, Entry.COUNT])
    return np.column_stack([used, table[used]]).astype(_STORED).tobytes()


def load_table(artifact: Artifact, rounds: Rounds) -> None:
    """If the artifact has been warmed."""
    if not (info := artifact.metadata.draft_table):
        return
    if info.version != DRAFT_TABLE_VERSION:
        raise SpeccError(f"{artifact.path} was warmed by a newer specc; upgrade specc or compile it again")
    if DRAFT_TABLE_FILE not in artifact.metadata.files or DRAFT_TABLE not in rounds.plan.state:
        raise damaged(artifact.path, "it lacks its draft table")
    table, words = _host_copy(rounds), np.fromfile(artifact.path / DRAFT_TABLE_FILE, _STORED)
    stored = words[: len(words) - len(words) % (1 + ENTRY_WIDTH)].reshape(-1, 1 + ENTRY_WIDTH)
    numbers, entries = stored[:, 0], stored[:, 1:]
    is_foreign = entries[:, Entry.TOKENS : Entry.WEIGHTS] >= artifact.metadata.target.vocabulary
    if stored.size < words.size or (words < 0).any() or (numbers >= len(table)).any() or is_foreign.any():
        raise damaged(artifact.path, f"{DRAFT_TABLE_FILE} does not fit the program")
    table[numbers] = entries
    if isinstance(rounds.executor, GpuExecutor):
        rounds.executor.copy_state(DRAFT_TABLE, table, to_device=True)


def _host_copy(rounds: Rounds) -> NDArray[np.int32]:
    """On a CPU, the table itself."""
    if DRAFT_TABLE in rounds.memory.state:
        return rounds.memory.state[DRAFT_TABLE].view(np.int32).reshape(-1, ENTRY_WIDTH)
    return np.zeros(rounds.plan.state[DRAFT_TABLE].width, np.int32).reshape(-1, ENTRY_WIDTH)
