"""All that a pass from outside the package needs. docs/passes.md is its manual."""

from torch.fx import Graph, Node

from specc.ir import ops
from specc.ir.formulas import operand
from specc.ir.graph import arguments, calls, is_call, is_weight, type_of, weight_of
from specc.passes.rules import Builder, Pass, Replacement, graph_pass, rewrite

__all__ = [
    "Builder",
    "Graph",
    "Node",
    "Pass",
    "Replacement",
    "arguments",
    "calls",
    "graph_pass",
    "is_call",
    "is_weight",
    "operand",
    "ops",
    "rewrite",
    "type_of",
    "weight_of",
]
