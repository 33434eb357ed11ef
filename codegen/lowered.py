"""What every back end returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph

from specc.codegen.layout import bytes_of
from specc.codegen.weight_file import WeightFile
from specc.ir import ops
from specc.ir.graph import arguments, calls, type_of, weight_of
from specc.ir.ops.routing import expert_rows
from specc.ir.weights import Weight


@dataclass(frozen=True)
class Lowered:
    plan: dict[str, Any]  # the contents of `program.json`
    weights: WeightFile

    def launches(self, entry: str) -> int:
        return len(self.plan["entries"][entry])


def multiplied(graph: Graph) -> Iterator[tuple[Weight, float]]:
    """The matrix of each matmul, and the share of it that one row reads."""
    for node in calls(graph, ops.linear):
        yield from ((weight_of(each), 1.0) for each in arguments(node)[1])
    for node in calls(graph, ops.routed_linear):
        _, experts, ids, outputs = arguments(node)
        yield weight_of(experts), type_of(ids).width * expert_rows(outputs) / type_of(experts).capacity


def streamed_bytes(graph: Graph) -> int:
    """What one call reads of its matrices when it takes every step: its floor in memory traffic."""
    return round(sum(bytes_of(weight.type) * share for weight, share in multiplied(graph)))
