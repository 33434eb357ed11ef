"""A program: named entry points over one weight table and declared state."""

from dataclasses import dataclass, field

from torch.fx import Graph

from specc.ir.errors import CompileError
from specc.ir.graph import inputs, is_weight, outputs, type_of, weight_of
from specc.ir.types import Type
from specc.ir.weights import Weight
from specc.runtime.artifact.plan import DrafterTraits


@dataclass(frozen=True)
class Program:
    """Inputs and outputs of the same name are one buffer, across entry points too.

    `schedules` lists the entry points that the host calls, in order, for each kind of round.
    """

    entries: dict[str, Graph]
    schedules: dict[str, list[str]]
    drafter: DrafterTraits = field(default_factory=DrafterTraits)

    def buffers(self) -> dict[str, Type]:
        return {name: type_ for name, type_ in self._named().items() if not type_.is_state}

    def state(self) -> dict[str, Type]:
        return {name: type_ for name, type_ in self._named().items() if type_.is_state}

    def weights(self) -> dict[str, Weight]:
        nodes = (node for graph in self.entries.values() for node in graph.nodes if is_weight(node))
        return {weight_of(node).name: weight_of(node) for node in nodes}

    def refuse_recurrent_state(self, what: str, way_out: str) -> None:
        if any(each.extent == "slots" for each in self.state().values()):
            raise CompileError(f"{what} has no support for recurrent layers (convolve, scan); {way_out}")

    def _named(self) -> dict[str, Type]:
        return {
            name: type_of(node)
            for graph in self.entries.values()
            for name, node in (inputs(graph) | outputs(graph)).items()
        }
