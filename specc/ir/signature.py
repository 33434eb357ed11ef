"""The inputs of a round, which every back end implements. `fields` describes their columns."""

from dataclasses import dataclass, field

from torch.fx import Graph, Node

from specc.ir.graph import add_input
from specc.ir.limits import LEAST_ROWS, MAX_DRAFTS, BatchLimits
from specc.ir.ops.round.recycling import ORDERS, entries_for
from specc.ir.types import PAGE_SIZE, Type, paged
from specc.runtime.artifact.tables import (
    DRAFT_TABLE,
    ENTRY_WIDTH,
    MAX_BIASED_TOKENS,
    MAX_END_IDS,
    Row,
    Sampling,
    Scored,
    SequenceField,
    SlotField,
)


@dataclass(frozen=True)
class Signature:
    context: int
    vocabulary: int
    max_drafts: int  # in a chain or a tree
    batch: BatchLimits = field(default_factory=BatchLimits)

    @property
    def slack(self) -> int:
        """Slots past a sequence's last token that verifying or drafting may write."""
        return self.max_drafts + 1

    def types(self) -> dict[str, Type]:
        most_scored = min(self.batch.rows, max(self.batch.sequences * (self.max_drafts + 1), LEAST_ROWS))
        rows = Type("rows", self.batch.rows, len(Row), "int32")
        sequences = Type("sequences", self.batch.sequences, len(SequenceField), "int32")
        scored = Type("scored", most_scored, len(Scored), "int32")
        return {
            "rows": rows,
            "tokens": rows.integers(1),
            "scored": scored,
            "masks": scored.integers(-(-self.vocabulary // 32)),
            "sequences": sequences,
            "sampling": sequences.floats(len(Sampling)),
            "page_table": sequences.integers(-(-(self.context + self.slack) // PAGE_SIZE)),
            "slot_table": sequences.integers(len(SlotField) + MAX_DRAFTS),
            "bias_ids": sequences.integers(MAX_BIASED_TOKENS),
            "bias_values": sequences.floats(MAX_BIASED_TOKENS),
            "end_ids": sequences.integers(MAX_END_IDS),
            "history": paged(1, "int32"),
            "logits": scored.floats(self.vocabulary),
            DRAFT_TABLE: Type("table", 0, ORDERS * entries_for(self.vocabulary) * ENTRY_WIDTH, "int32"),
        }

    def input(self, graph: Graph, name: str) -> Node:
        return add_input(graph, name, self.types()[name])

    def inputs(self, graph: Graph, *names: str) -> list[Node]:
        return [self.input(graph, name) for name in names]

    def pick_inputs(self, graph: Graph) -> list[Node]:
        """What `pick` reads after the history."""
        return self.inputs(graph, "page_table", "sequences", "sampling", "bias_ids", "bias_values", "end_ids")
