"""DFlash (arXiv 2602.06036): one pass over the anchor and a block of mask tokens.

The target's states never pass through its layers; they only become extra keys and values.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.fx import Node

from specc.drafters.layers import Layer, Linear, Norm, SelfAttention, Sight, Sizes, after_first, softcapped
from specc.drafters.protocol import FILL_IN
from specc.drafters.stage import Stage
from specc.drafters.tables import ReleasedDrafter, Tables


@dataclass(frozen=True)
class BlockConfig:
    size: int
    layout: str
    mask_token: int
    taps: Sequence[int]
    sights: Sequence[Sight]  # one for each layer
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    softcap: float = 0.0
    has_mask_embedding: bool = False  # in place of the mask token's row of the table


class DFlash(ReleasedDrafter):
    """A round that asks for fewer drafts runs a shorter block."""

    def __init__(self, sizes: Sizes, tables: Tables, block: BlockConfig) -> None:
        super().__init__(sizes, tables)
        self.block, self.taps, self.slot_layout = block, tuple(block.taps), block.layout
        self.fc = Linear(len(block.taps) * sizes.hidden, sizes.hidden, bias=False)
        self.hidden_norm, self.norm = Norm(sizes.hidden, sizes.epsilon), Norm(sizes.hidden, sizes.epsilon)
        self.layers = nn.ModuleList(Layer(sizes, i, sight) for i, sight in enumerate(block.sights))
        self.mask_embedding = nn.Parameter(torch.zeros(sizes.hidden)) if block.has_mask_embedding else None

    @property
    def idle_slots(self) -> int:
        """Filling in, the anchor's slot predicts nothing."""
        return int(self.slot_layout == FILL_IN)

    def draft_counts(self) -> tuple[int, int]:
        return self.block.size - self.idle_slots, self.block.size - self.idle_slots

    def absorb(self, stage: Stage) -> None:
        rows, taps = stage.accepted(self.sizes.hidden)
        entries = stage.run(self.context, rows, *taps)
        for layer in range(len(self.layers)):
            stage.remember(layer, rows, entries[2 * layer], entries[2 * layer + 1], self.sizes.kv_heads)

    def propose(self, stage: Stage, drafts: int) -> None:
        block, tokens = stage.block(self.idle_slots, self.block.mask_token)
        block_states = stage.run(self.denoise, block, self.embed(stage, block, tokens))
        slots, _ = stage.block()
        states = stage.at(block_states, block, slots, self.idle_slots)
        logits = self.logits(stage, slots, states)
        if self.block.logit_scale != 1 or self.block.softcap:
            logits = stage.run(self._rescale, slots, logits)
        self.choose(stage, drafts, Slots(slots, states, logits, block, block_states))

    def choose(self, stage: Stage, drafts: int, slots: "Slots") -> None:
        for _ in range(drafts):
            rows = stage.step()
            stage.draft(rows, stage.at(slots.logits, slots.rows, rows), ids=self.token_ids())

    def context(self, positions: Tensor, *taps: Tensor) -> list[Tensor]:
        features = self.hidden_norm(self.fc(torch.cat(taps, -1)))
        attentions = (each for each in self.modules() if isinstance(each, SelfAttention))
        return [entry.flatten(2) for each in attentions for entry in each.entries(positions, features)]

    def denoise(self, positions: Tensor, embeddings: Tensor) -> Tensor:
        states = self.first_states(embeddings)
        for layer in self.layers:
            states = layer(positions, states)
        return self.norm(states)

    def first_states(self, embeddings: Tensor) -> Tensor:
        if self.mask_embedding is not None:
            is_mask = after_first(embeddings)
            embeddings = is_mask * self.mask_embedding.float() + (1 - is_mask) * embeddings
        return embeddings if self.block.embedding_scale == 1 else embeddings * self.block.embedding_scale

    def _rescale(self, positions: Tensor, logits: Tensor) -> Tensor:
        return softcapped(logits * self.block.logit_scale, self.block.softcap)


@dataclass(frozen=True)
class Slots:
    """Each row's state and logits are for the token after it. The block's are as the layers left them."""

    rows: Node
    states: Node
    logits: Node
    block: Node
    block_states: Node
