"""What every back end returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from specc.codegen.plan.layout import bytes_of
from specc.codegen.weights.file import WeightFile
from specc.ir import ops
from specc.ir.graph import arguments, is_call, type_of, weight_of
from specc.ir.ops.model.routing import expert_rows
from specc.ir.weights import Weight


@dataclass(frozen=True)
class Lowered:
    plan: dict[str, Any]  # the contents of `program.json`
    weights: WeightFile

    def launches(self, entry: str) -> int:
        return len(self.plan["entries"][entry])


def multiplied(node: Node) -> Iterator[tuple[Weight, float]]:
    """The matrices of a matmul, and the share of each that one row reads."""
    if node.target in (ops.linear, ops.head_and_pick):
        yield from ((weight_of(each), 1.0) for each in arguments(node)[1])
    elif is_call(node, ops.routed_linear):
        _, experts, ids, outputs = arguments(node)
        yield weight_of(experts), type_of(ids).width * expert_rows(outputs) / type_of(experts).capacity


def bytes_read(node: Node) -> int:
    return round(sum(bytes_of(weight.type) * share for weight, share in multiplied(node)))


def streamed_bytes(graph: Graph) -> int:
    """What one call reads of its matrices when it takes every step: its floor in memory traffic."""
    return sum(map(bytes_read, graph.nodes))
