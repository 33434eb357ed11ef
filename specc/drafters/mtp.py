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
    """Each step feeds the layer its own output. That and the target's state are both what the LM head reads.

    With a `mixer`, both are instead several residual streams, from which it makes the LM head's input.
    """

    def __init__(self, join: "MtpJoin | StreamsJoin", decoder: Any, mixer: nn.Module | None = None) -> None:
        """`decoder` is a transformers base model of the head's layers."""
        super().__init__()
        self.join, self.decoder, self.mixer = join, decoder, mixer
        self.taps_head_input = mixer is None

    def choose_taps(self, target_layers: int) -> tuple[int, ...]:
        return () if self.taps_head_input else self.taps or (target_layers,)

    def propose(self, stage: Stage, drafts: int) -> None:
        def decode(rows: Node, tokens: Node, states: Node) -> Node:
            return stage.run(self.decode, rows, stage.embed(tokens), states)

        def draft(rows: Node, outputs: Node) -> Node:
            stage.draft(rows, stage.head(stage.run(self._mixed, rows, outputs) if self.mixer else outputs))
            return outputs

        accepted, (states,) = stage.accepted(self.join.width)
        draft_from_pairs(stage, drafts, accepted, states, decode, draft)

    def decode(self, positions: Tensor, embeddings: Tensor, states: Tensor) -> Tensor:
        joined = self.join(embeddings, states).to(self.decoder.dtype)
        with exportable_experts(self.decoder):
            output = self.decoder(inputs_embeds=joined, use_cache=False)
        return output.last_hidden_state.float()

    def _mixed(self, positions: Tensor, streams: Tensor) -> Tensor:
        assert self.mixer
        return self.mixer(streams.to(self.decoder.dtype)).float()


class MtpJoin(nn.Module):
    """Makes the layer's input from a token's embedding and the state before that token."""

    def __init__(self, enorm: nn.Module, hnorm: nn.Module, hidden: int) -> None:
        super().__init__()
        self.enorm, self.hnorm, self.width = enorm, hnorm, hidden
        self.eh_proj = nn.Linear(2 * hidden, hidden, bias=False, device="meta")

    def forward(self, embeddings: Tensor, states: Tensor) -> Tensor:
        return _projected(self.eh_proj, torch.cat([self.enorm(embeddings), self.hnorm(states)], -1))


class StreamsJoin(nn.Module):
    """As `MtpJoin`, for each residual stream, with the projection in two halves."""

    def __init__(self, enorm: nn.Module, hnorm: nn.Module, hidden: int, streams: int) -> None:
        super().__init__()
        self.enorm, self.hnorm, self.width = enorm, hnorm, streams * hidden
        self.e_proj, self.h_proj = (nn.Linear(hidden, hidden, bias=False, device="meta") for _ in range(2))

    def forward(self, embeddings: Tensor, states: Tensor) -> Tensor:
        streams = self.hnorm(states).unflatten(-1, (-1, self.h_proj.in_features))
        shared = _projected(self.e_proj, self.enorm(embeddings)).unsqueeze(-2)
        return (_projected(self.h_proj, streams) + shared).flatten(-2)


def _projected(linear: nn.Linear, x: Tensor) -> Tensor:
    return linear(x.to(linear.weight.dtype))
