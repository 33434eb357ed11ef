"""What a pass is, and the two ways to write one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from specc.ir.graph import add_weight, call, calls
from specc.ir.op import Op
from specc.ir.weights import WeightTable

# The graphs that a pass may run on: each captured model or method, two stages of a round, and the plain
# round that every fused one starts with.
MODEL, VERIFY, DRAFT, PLAIN = SCOPES = ("model", "verify", "draft", "plain")


@dataclass(frozen=True)
class Pass:
    """`apply` rewrites a graph in place and returns its number of matches."""

    name: str
    apply: Callable[[Graph, WeightTable], int]
    preserves_bits: bool
    on: tuple[str, ...]
    changes_caches: bool = False  # what a KV cache holds, so those results cannot be compared

    def __post_init__(self) -> None:
        if not self.on or set(self.on) - set(SCOPES):
            raise ValueError(f"on must be a list of some of {', '.join(SCOPES)}")


@dataclass(frozen=True)
class Builder:
    """Adds nodes to a graph, just before the one that is being replaced."""

    graph: Graph
    weights: WeightTable

    def call(self, op: Op, *arguments: Any) -> Any:
        """Its node, or a tuple of nodes if the op has several results."""
        return call(self.graph, op, *arguments)

    def weight(self, matrix: Tensor, dtype: str = "float32") -> Node:
        return add_weight(self.graph, self.weights.add(matrix, dtype=dtype))


Replacement = Callable[[Builder], Node]
Rule = Callable[[Node], Replacement | None]
_MOST_REPEATS = 10_000  # of a rule on its own result; real chains are a few calls long


def graph_pass(
    *, preserves_bits: bool, on: Sequence[str] = (MODEL,), changes_caches: bool = False
) -> Callable[[Callable[[Graph, WeightTable], int]], Pass]:
    return lambda apply: Pass(apply.__name__, apply, preserves_bits, tuple(on), changes_caches)


def rewrite(op: Op, *, preserves_bits: bool, on: Sequence[str] = (MODEL,)) -> Callable[[Rule], Pass]:
    """Makes a pass of a rule that looks at one call of `op` and may offer an equal value."""

    def make(rule: Rule) -> Pass:
        def apply(graph: Graph, weights: WeightTable) -> int:
            return sum(_exhaust(rule, op, node, Builder(graph, weights)) for node in calls(graph, op))

        return Pass(rule.__name__, apply, preserves_bits, tuple(on))

    return make


def _exhaust(rule: Rule, op: Op, node: Node, builder: Builder) -> int:
    for matches in range(_MOST_REPEATS):
        if not (node.users and node.target is op and (build := rule(node))):
            return matches
        with builder.graph.inserting_before(node):
            replacement = build(builder)
        node.replace_all_uses_with(replacement)
        _erase_unused(node)
        node = replacement
    raise ValueError("its rule keeps matching its own result")


def _erase_unused(node: Node) -> None:
    """At once, since rules count a value's readers."""
    pending = [node]
    while pending:
        node = pending.pop()
        if not node.users and isinstance(node.target, Op) and not node._erased:
            pending += node.all_input_nodes
            node.graph.erase_node(node)
