"""Drafts with a smaller language model, unrolled in the graph."""

from torch import Tensor

from specc.drafters.protocol import Drafter
from specc.drafters.stage import Stage
from specc.frontend.sources.source import Source


class SmallModel(Drafter):
    """It needs only ids, so it absorbs nothing: the first step reads whatever it has missed."""

    kind = "small model"

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source, self.name = source, source.name

    def tensors(self) -> list[Tensor]:
        return self.source.tensors()

    def propose(self, stage: Stage, drafts: int) -> None:
        model, name = self.source.model, self.source.name
        unread = stage.unread()
        logits = stage.run_model(model, name, unread)
        rows = stage.step()
        stage.draft(rows, stage.at(logits, unread, rows), absorbed=True)
        for _ in range(drafts - 1):
            rows = stage.step()
            stage.draft(rows, stage.run_model(model, name, rows), absorbed=True)
