"""The inputs of a round, which every back end implements. `fields` describes their columns."""

from dataclasses import dataclass

from torch.fx import Graph, Node

from specc.ir.fields import MAX_BIASED_TOKENS, MAX_END_IDS, Row, Sampling, Scored, Sequence
from specc.ir.graph import add_input
from specc.ir.types import PAGE_SIZE, Type, paged

MAX_ROWS = 288
MAX_SEQUENCES = 32
MAX_DRAFTS = 63


@dataclass(frozen=True)
class Signature:
    context: int
    vocabulary: int
    max_drafts: int  # in a chain or a tree

    @property
    def slack(self) -> int:
        """Slots past a sequence's last token that verifying or drafting may write."""
        return self.max_drafts + 1

    def types(self) -> dict[str, Type]:
        rows = Type("rows", MAX_ROWS, len(Row), "int32")
        sequences = Type("sequences", MAX_SEQUENCES, len(Sequence), "int32")
        scored = Type("scored", min(MAX_ROWS, MAX_SEQUENCES * (self.max_drafts + 1)), len(Scored), "int32")
        return {
            "rows": rows,
            "tokens": rows.integers(1),
            "scored": scored,
            "masks": scored.integers(-(-self.vocabulary // 32)),
            "sequences": sequences,
            "sampling": sequences.floats(len(Sampling)),
            "page_table": sequences.integers(-(-(self.context + self.slack) // PAGE_SIZE)),
            "bias_ids": sequences.integers(MAX_BIASED_TOKENS),
            "bias_values": sequences.floats(MAX_BIASED_TOKENS),
            "end_ids": sequences.integers(MAX_END_IDS),
            "history": paged(1, "int32"),
        }

    def input(self, graph: Graph, name: str) -> Node:
        return add_input(graph, name, self.types()[name])

    def inputs(self, graph: Graph, *names: str) -> list[Node]:
        return [self.input(graph, name) for name in names]

    def pick_inputs(self, graph: Graph) -> list[Node]:
        """What `pick` reads after the history."""
        return self.inputs(graph, "page_table", "sequences", "sampling", "bias_ids", "bias_values", "end_ids")
