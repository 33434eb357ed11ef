"""What a drafter is."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor, nn

if TYPE_CHECKING:
    from specc.drafters.stage import Stage


class Drafter(nn.Module):
    """`absorb` and `propose` run once, at compile time, and describe every round."""

    taps: tuple[int, ...] = ()  # target states to read: 0 is the embedding, and i the output of layer i - 1
    default_drafts = 7
    max_drafts: int | None = None  # the most it can propose, if it has a limit
    target_layers: int | None = None  # of the target that it was trained for, if it knows
    name = ""

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    def tensors(self) -> list[Tensor]:
        return list(self.parameters())

    def absorb(self, stage: Stage) -> None:
        """Takes in the rows that the target has just accepted."""

    def propose(self, stage: Stage, drafts: int) -> None:
        """Calls `stage.draft` once for each of steps 0 to `drafts - 1`."""
        raise NotImplementedError
