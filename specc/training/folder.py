"""A run's folder. The drafter is at its top, and what resuming needs is under `run/`.

Every file is written beside its place and then renamed, so a kill leaves the old one or the new.
"""

import fcntl
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from specc.frontend.sources.messages import refusing
from specc.runtime.artifact.sealing import flush_to_disk
from specc.runtime.errors import SpeccError
from specc.training.corpus import Corpus, Sample
from specc.training.options import STEP_OPTIONS, flag

FORMAT_VERSION = 1
_SAMPLES_A_FILE = 4096  # at usual lengths, well under the size limit of a prompt file
_START_OVER = "choose another --output, or delete this one to start over"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self._run = self.path / "run"
        self.states = self._run / "states"
        self._lock: int | None = None

    def claim(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The record of how far the run has got. A folder that holds anything else is left alone."""
        record = self._run / "run.json"
        with refusing(self.path, "cannot be written", "choose another --output"):
            is_taken = self.path.exists() and any(each != self._run for each in self.path.iterdir())
            if not record.exists() and (is_taken or any(self._run.glob("[!.]*"))):
                raise SpeccError(
                    f"{self.path} holds other files, and no run to resume; choose another --output"
                )
            self._run.mkdir(parents=True, exist_ok=True)
            self._hold()
        settings = json.loads(json.dumps(settings))
        if not record.exists():
            progress = {"written": [], "done": 0, "seconds": 0.0, "chunk_seconds": 0.0}
            self.save_record({"format_version": FORMAT_VERSION, "settings": settings, **progress})
        with refusing(record, "is damaged", _START_OVER):
            saved = json.loads(record.read_bytes())
            if saved["format_version"] > FORMAT_VERSION:
                raise SpeccError(f"{self.path} was written by a later specc; upgrade specc to resume it")
            changed = [name for name, value in saved["settings"].items() if settings.get(name) != value]
        if not (self._run / "checkpoint.pt").exists():  # the answers alone suit any drafter
            changed = [name for name in changed if name not in STEP_OPTIONS]
        if changed and saved["done"]:
            name = "target" if changed[0] == "target" else flag(changed[0])
            raise SpeccError(
                f"{self.path} holds a run with another {name}; repeat that run's, or {_START_OVER}"
            )
        self.save_record(saved := saved | {"settings": settings})
        return saved

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)

    def save_record(self, record: dict[str, Any]) -> None:
        self.write_text("run/run.json", json.dumps(record))

    def add_samples(self, record: dict[str, Any], samples: Sequence[Sample]) -> None:
        for first in range(0, len(samples), _SAMPLES_A_FILE):
            name = f"{len(record['written']):05}.jsonl"
            lines = map(Sample.line, samples[first : first + _SAMPLES_A_FILE])
            self.write_text(f"run/corpus/{name}", "".join(lines))
            record["written"].append(name)
        self.save_record(record)

    def corpus(self, record: dict[str, Any]) -> Corpus:
        with refusing(self._run / "corpus", "is damaged", _START_OVER):
            files = (self._run / "corpus" / name for name in record["written"])
            lines = (line for path in files for line in path.read_bytes().splitlines())
            return Corpus(
                [Sample.of(**json.loads(line)) for line in lines], record["done"], record["chunk_seconds"]
            )

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        def save(path: Path) -> None:
            with path.open("wb") as file:
                torch.save(state, file)

        self.write("run/checkpoint.pt", save)

    def checkpoint(self) -> dict[str, Any] | None:
        if not (path := self._run / "checkpoint.pt").exists():
            return None
        with refusing(path, "is damaged", "delete it to train again on the same answers"):
            return torch.load(path, map_location="cpu", weights_only=True)

    def write_text(self, name: str, text: str) -> None:
        self.write(name, lambda path: path.write_text(text, encoding="utf-8"))

    def write(self, name: str, fill: Callable[[Path], object]) -> None:
        path = self.path / name
        partial = path.with_name(f".partial-{path.name}")
        try:
            with refusing(path, "cannot be written", "free some space, and run the same command to resume"):
                path.parent.mkdir(exist_ok=True)
                fill(partial)
                flush_to_disk(partial)
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _hold(self) -> None:
        self._lock = os.open(self._run, os.O_RDONLY)
        with suppress(OSError):  # some disks have no locks
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SpeccError(
                    f"another run is writing {self.path}; wait for it, or choose another --output"
                ) from None
