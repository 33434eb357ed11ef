"""What every back end returns."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch.fx import Graph, Node

from specc.codegen.plan.layout import bytes_of
from specc.codegen.weights.file import WeightFile
from specc.ir.graph import matrices_of, weight_of
from specc.ir.weights import Weight
from specc.runtime.artifact.plan import AnyPlan


@dataclass(frozen=True)
class Lowered:
    plan: AnyPlan
    weights: WeightFile


def multiplied(node: Node) -> Iterator[tuple[Weight, float]]:
    """The matrices of a matmul, and the share of each that one row reads."""
    return ((weight_of(each), share) for each, share in matrices_of(node).items() if share)


def bytes_read(node: Node) -> int:
    return round(sum(bytes_of(weight.type) * share for weight, share in multiplied(node)))


def streamed_bytes(graph: Graph) -> int:
    """What one call reads of its matrices when it takes every step: its floor in memory traffic."""
    return sum(map(bytes_read, graph.nodes))
