"""A released drafter's embedding and head: its own if its checkpoint has them, and otherwise the target's."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.fx import Node

from specc.drafters.layers import Linear, Sizes
from specc.drafters.protocol import Drafter
from specc.drafters.stage import Stage


@dataclass(frozen=True)
class Tables:
    vocabulary: int
    draft_vocabulary: int
    has_embedding: bool = False
    has_head: bool = False
    has_offsets: bool = False


class ReleasedDrafter(Drafter):
    d2t: Tensor | None  # column `c` of the logits is the target's token `c + d2t[c]`

    def __init__(self, sizes: Sizes, tables: Tables) -> None:
        super().__init__()
        self.sizes, self.tables, self.target_vocabulary = sizes, tables, tables.vocabulary
        columns = tables.draft_vocabulary
        self.embed_tokens = nn.Embedding(tables.vocabulary, sizes.hidden) if tables.has_embedding else None
        self.lm_head = Linear(sizes.hidden, columns, bias=False) if tables.has_head else None
        self.register_buffer("d2t", torch.zeros(columns, dtype=torch.long) if tables.has_offsets else None)

    def embed(self, stage: Stage, rows: Node, tokens: Node) -> Node:
        return stage.embed(tokens) if self.embed_tokens is None else stage.run(self._embed, rows, tokens)

    def logits(self, stage: Stage, rows: Node, states: Node) -> Node:
        return stage.head(states) if self.lm_head is None else stage.run(self._head, rows, states)

    def token_ids(self) -> Tensor | None:
        """Of each column of the logits, unless they are the target's own."""
        return None if self.d2t is None or not self.d2t.any() else torch.arange(len(self.d2t)) + self.d2t

    def _embed(self, positions: Tensor, tokens: Tensor) -> Tensor:
        assert self.embed_tokens is not None
        return self.embed_tokens(tokens).float()

    def _head(self, positions: Tensor, states: Tensor) -> Tensor:
        assert self.lm_head is not None
        return self.lm_head(states)
