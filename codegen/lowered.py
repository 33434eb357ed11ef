"""What every back end returns."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Graph

from specc.codegen.layout import bytes_of
from specc.codegen.weight_file import WeightFile
from specc.ir import ops
from specc.ir.graph import arguments, calls, type_of


@dataclass(frozen=True)
class Lowered:
    plan: dict[str, Any]  # the contents of `program.json`
    weights: WeightFile

    def launches(self, entry: str) -> int:
        return len(self.plan["entries"][entry])


def streamed_bytes(graph: Graph) -> int:
    """The matrices that one call reads when it takes every step: its floor in memory traffic."""
    return sum(bytes_of(type_of(each)) for node in calls(graph, ops.linear) for each in arguments(node)[1])
