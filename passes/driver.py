"""The loop that runs, cleans up after, checks and counts passes."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph

from specc.ir.errors import CompileError
from specc.ir.graph import outputs, remove_dead_nodes, type_of, verify
from specc.ir.types import Type
from specc.ir.weights import WeightTable
from specc.passes.rules import Pass

# Sees a graph and its name before any pass, with None, and then after each, with its number of matches.
Observer = Callable[[str, Graph, Pass | None, int], None]


@dataclass
class Driver:
    weights: WeightTable = field(default_factory=WeightTable)
    observers: Sequence[Observer] = ()
    matches: Counter[tuple[str, bool]] = field(default_factory=Counter)

    def run(self, passes: Iterable[Pass], graph: Graph, name: str = "a graph") -> Graph:
        earlier, results = list[str](), _result_types(graph)
        self._show(name, graph, None, 0)
        for each in passes:
            try:
                self.count(each.name, matches := each.apply(graph, self.weights), each.preserves_bits)
                verify(graph)
                remove_dead_nodes(graph)
                if each.changes_caches:
                    results |= {name: x for name, x in _result_types(graph).items() if x.extent == "pages"}
                if _result_types(graph) != results:
                    raise ValueError("the graph's results have changed in name or type")
                self._show(name, graph, each, matches)
            except Exception as error:
                cause = str(error) if isinstance(error, ValueError | CompileError) else repr(error)
                raise CompileError(
                    f"the pass {each.name} failed on {name}, after {', '.join(earlier) or 'no other'}: "
                    f"{cause[:300]}; mend it, or leave it out of --passes"
                ) from error
            earlier.append(each.name)
        return graph

    def count(self, name: str, matches: int, preserves_bits: bool) -> None:
        self.matches[name, preserves_bits] += matches

    def report(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "matches": matches, "preserves_bits": preserves_bits}
            for (name, preserves_bits), matches in self.matches.items()
        ]

    def _show(self, name: str, graph: Graph, last: Pass | None, matches: int) -> None:
        for observer in self.observers:
            observer(name, graph, last, matches)


def _result_types(graph: Graph) -> dict[str, Type]:
    return {name: type_of(node) for name, node in outputs(graph).items()}
