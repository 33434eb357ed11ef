"""Writes each graph as text: as it arrives, and after each pass that changes it."""

import re
from pathlib import Path

from torch.fx import Graph

from specc.ir.errors import CompileError
from specc.ir.text import graph_text
from specc.passes.rules import Pass

_OWN_FILE = re.compile(r"\d{3,}-[\w.-]+\.ir")


class Dumps:
    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for stale in (path for path in folder.iterdir() if _OWN_FILE.fullmatch(path.name)):
                stale.unlink()
        except OSError as error:
            raise CompileError(
                f"cannot write {folder}: {error.strerror}; choose another --dump-ir"
            ) from error

    def __call__(self, name: str, graph: Graph, last: Pass | None, matches: int) -> None:
        if last and not matches:
            return
        title = f"{name}, after {last.name} with {matches} matches" if last else name
        stem = re.sub(r"[^\w.]+", "-", f"{self._count:03} {name} {last.name if last else ''}".strip())
        (self._folder / f"{stem}.ir").write_text(f"# {title}\n{graph_text(graph)}", encoding="utf-8")
        self._count += 1
