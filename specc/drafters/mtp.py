"""A checkpoint's own multi-token prediction (MTP) head: one more layer of the target's class."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from specc.drafters.pairs import draft_from_pairs
from specc.drafters.protocol import Drafter
from specc.drafters.stage import Stage
from specc.frontend.sources.modules import exportable_experts


class Mtp(Drafter):
    """Each step feeds the one layer its own output. That and the target's state are both taken normed."""

    def __init__(self, target_norm: nn.Module, join: "MtpJoin", decoder: Any) -> None:
        """`decoder` is a transformers base model of one layer, which ends in the head's last norm."""
        super().__init__()
        self.target_norm, self.join, self.decoder = target_norm, join, decoder

    def choose_taps(self, target_layers: int) -> tuple[int, ...]:
        return self.taps or (target_layers,)

    def tensors(self) -> list[Tensor]:
        return [*self.join.parameters(), *self.decoder.parameters()]

    def propose(self, stage: Stage, drafts: int) -> None:
        def decode(rows: Node, tokens: Node, states: Node) -> Node:
            return stage.run(self.decode, rows, stage.embed(tokens), states)

        def draft(rows: Node, outputs: Node) -> Node:
            stage.draft(rows, stage.head(outputs))
            return outputs

        accepted, taps = stage.accepted(self.join.eh_proj.out_features)
        draft_from_pairs(stage, drafts, accepted, stage.run(self._normed, accepted, *taps), decode, draft)

    def decode(self, positions: Tensor, embeddings: Tensor, states: Tensor) -> Tensor:
        joined = self.join(embeddings, states).to(self.decoder.dtype)
        with exportable_experts(self.decoder):
            output = self.decoder(inputs_embeds=joined, use_cache=False)
        return output.last_hidden_state.float()

    def _normed(self, positions: Tensor, states: Tensor) -> Tensor:
        return self.target_norm(states).float()


class MtpJoin(nn.Module):
    """Makes the layer's input from a token's embedding and the state before that token."""

    def __init__(self, enorm: nn.Module, hnorm: nn.Module, hidden: int) -> None:
        super().__init__()
        self.enorm, self.hnorm = enorm, hnorm
        self.eh_proj = nn.Linear(2 * hidden, hidden, bias=False, device="meta")

    def forward(self, embeddings: Tensor, states: Tensor) -> Tensor:
        joined = torch.cat([self.enorm(embeddings), self.hnorm(states)], -1)
        return self.eh_proj(joined.to(self.eh_proj.weight.dtype))
