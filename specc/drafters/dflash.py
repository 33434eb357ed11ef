"""DFlash (arXiv 2602.06036): one pass over the anchor and a block of mask tokens.

The target's states never pass through its layers; they only become extra keys and values.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from specc.drafters.layers import Attention, Layer, Linear, Norm, Sizes
from specc.drafters.protocol import Drafter
from specc.drafters.stage import Stage


@dataclass(frozen=True)
class BlockOptions:
    size: int
    mask_token: int
    masks: Sequence[tuple[int, bool]]  # each layer's window, and whether it is causal within the block
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    softcap: float = 0.0


class DFlash(Drafter):
    """Slot `k` of the block predicts the token at its own position, so the anchor's slot predicts nothing."""

    def __init__(self, sizes: Sizes, taps: Sequence[int], block: BlockOptions) -> None:
        super().__init__()
        self.taps, self.sizes, self.block = tuple(taps), sizes, block
        self.default_drafts = self.max_drafts = block.size - 1
        self.fc = Linear(len(taps) * sizes.hidden, sizes.hidden, bias=False)
        self.hidden_norm, self.norm = Norm(sizes.hidden, sizes.epsilon), Norm(sizes.hidden, sizes.epsilon)
        self.layers = nn.ModuleList(
            Layer(sizes, head_norms=True, layer=i, window=window, causal=causal)
            for i, (window, causal) in enumerate(block.masks)
        )

    def absorb(self, stage: Stage) -> None:
        rows, taps = stage.accepted(width=self.sizes.hidden)
        entries = stage.run(self._context, rows, *taps)
        for layer in range(len(self.layers)):
            stage.remember(layer, rows, entries[2 * layer], entries[2 * layer + 1], self.sizes.kv_heads)

    def propose(self, stage: Stage, drafts: int) -> None:
        block, tokens = stage.block(drafts + 1, self.block.mask_token)
        logits = stage.head(stage.run(self._denoise, block, stage.embed(tokens)))
        if self.block.logit_scale != 1 or self.block.softcap:
            logits = stage.run(self._rescale, block, logits)
        for _ in range(drafts):
            rows = stage.step()
            stage.draft(rows, stage.at(logits, block, rows, offset=1))

    def _context(self, positions: Tensor, *taps: Tensor) -> list[Tensor]:
        features = self.hidden_norm(self.fc(torch.cat(taps, -1)))
        attentions = (each for each in self.modules() if isinstance(each, Attention))
        return [entry.flatten(2) for each in attentions for entry in each.entries(positions, features)]

    def _denoise(self, positions: Tensor, embeddings: Tensor) -> Tensor:
        states = embeddings * self.block.embedding_scale
        for layer in self.layers:
            states = layer(positions, states)
        return self.norm(states)

    def _rescale(self, positions: Tensor, logits: Tensor) -> Tensor:
        logits, cap = logits * self.block.logit_scale, self.block.softcap
        return cap * torch.tanh(logits / cap) if cap else logits
