"""What a pass is, and the loop that runs, cleans up after, checks and counts passes."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from specc.ir.graph import calls, remove_dead_nodes, verify
from specc.ir.op import Op
from specc.ir.weights import WeightTable

Replacement = Callable[[Graph], Node]


@dataclass(frozen=True)
class Pass:
    """`apply` rewrites a graph in place and returns its number of matches."""

    name: str
    apply: Callable[[Graph, WeightTable], int]
    preserves_bits: bool


def graph_pass(*, preserves_bits: bool) -> Callable[[Callable[[Graph, WeightTable], int]], Pass]:
    return lambda apply: Pass(apply.__name__, apply, preserves_bits)


def rewrite(op: Op, *, preserves_bits: bool) -> Callable[[Callable[[Node], Replacement | None]], Pass]:
    """Makes a pass of a rule that looks at one call of `op` and may offer an equal value."""

    def make(rule: Callable[[Node], Replacement | None]) -> Pass:
        def apply(graph: Graph, weights: WeightTable) -> int:
            matches = 0
            for node in calls(graph, op):
                while node.users and node.target is op and (build := rule(node)):
                    with graph.inserting_before(node):
                        replacement = build(graph)
                    node.replace_all_uses_with(replacement)
                    _erase_unused(node)
                    node, matches = replacement, matches + 1
            return matches

        return Pass(rule.__name__, apply, preserves_bits)

    return make


def _erase_unused(node: Node) -> None:
    """At once, since rules count a value's readers."""
    pending = [node]
    while pending:
        node = pending.pop()
        if not node.users and isinstance(node.target, Op) and not node._erased:
            pending += node.all_input_nodes
            node.graph.erase_node(node)


@dataclass
class Driver:
    weights: WeightTable = field(default_factory=WeightTable)
    _matches: Counter[tuple[str, bool]] = field(default_factory=Counter)

    def run(self, passes: Iterable[Pass], graph: Graph) -> Graph:
        earlier: list[str] = []
        for each in passes:
            try:
                self.count(each.name, each.apply(graph, self.weights), preserves_bits=each.preserves_bits)
                remove_dead_nodes(graph)
                verify(graph)
            except Exception as error:
                error.add_note(f"in the pass {each.name}, after {', '.join(earlier) or 'no other'}")
                raise
            earlier.append(each.name)
        return graph

    def count(self, name: str, matches: int, *, preserves_bits: bool) -> None:
        self._matches[name, preserves_bits] += matches

    def report(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "matches": matches, "preserves_bits": preserves_bits}
            for (name, preserves_bits), matches in self._matches.items()
        ]
