"""What a drafter is."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor, nn

if TYPE_CHECKING:
    from specc.drafters.stage import Stage
    from specc.frontend.sources.source import Source

FILL_IN, NEXT_TOKEN = SLOT_LAYOUTS = ("fill-in", "next-token")


class Drafter(nn.Module):
    """`absorb` and `propose` run once, at compile time, and describe every round."""

    taps: tuple[int, ...] = ()  # target states to read: 0 is the embedding, and i the output of layer i - 1
    taps_head_input = False  # one more tap, after the others: what the target's head reads
    slot_layout: str | None = None  # of a block: whether a slot predicts its own position or the next
    is_learned = True  # so poor acceptance is a fault, and worth a probe
    name = ""
    warning: str | None = None  # why it takes the place of the target's own head
    # Of the target that it was trained for, where it knows them.
    target_name: str | None = None
    target_layers: int | None = None
    target_vocabulary: int | None = None

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    def draft_counts(self) -> tuple[int, int | None]:
        """How many tokens it proposes by default, and at most."""
        return 7, None

    def fit_target(self, target: Source) -> None:
        """Takes from the target what its own checkpoint leaves out."""

    def choose_taps(self, target_layers: int) -> tuple[int, ...]:
        return tuple(self.taps)

    def tensors(self) -> list[Tensor]:
        return list(self.parameters())

    def absorb(self, stage: Stage) -> None:
        """Takes in the rows that the target has just accepted."""

    def propose(self, stage: Stage, drafts: int) -> None:
        """Calls `stage.draft` once for each of steps 0 to `drafts - 1`."""
        raise NotImplementedError
