"""The calls of a round, as the artifact's `graph.json` lists them."""

import json
import re
from dataclasses import dataclass

from specc.runtime.artifact import GRAPH_FILE, Artifact


@dataclass(frozen=True)
class OutlinedCall:
    op: str
    result: str
    matrices: list[str]
    reads: list[int]  # earlier calls of its entry point
    gate: str  # it is skipped while there are none of these rows
    weight_bytes: int
    drafting: bool

    @property
    def label(self) -> str:
        """The same in every layer and every step."""
        return " ".join([self.op, *(self.matrices or [re.sub(r"step\d+", "step", self.result)])])

    def runs_with(self, drafted: int, has_tree: bool) -> bool:
        """In a round whose longest new chain has `drafted` tokens."""
        if self.gate == "moves":
            return has_tree
        if step := re.fullmatch(r"step(\d+)", self.gate):
            return int(step[1]) < drafted
        return drafted > 0 or not self.gate.startswith(("block", "unread"))


def schedules(artifact: Artifact) -> dict[str, dict[str, list[OutlinedCall]]]:
    """For each kind of round, its entry points in order."""
    entries = json.loads((artifact.path / GRAPH_FILE).read_bytes())
    return {
        kind: {name: [OutlinedCall(**each) for each in entries[name]] for name in names}
        for kind, names in artifact.plan.schedules.items()
    }
