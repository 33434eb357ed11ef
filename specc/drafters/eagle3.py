"""EAGLE-3 (arXiv 2503.01840): a causal model over pairs of a target state and the token after it.

It drafts serially, taking its own output for the target's state. Those rows are dropped even if accepted.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.fx import Node

from specc.drafters.layers import Layer, Linear, Norm, SelfAttention, Sight, Sizes, softcapped
from specc.drafters.pairs import draft_from_pairs
from specc.drafters.stage import Stage
from specc.drafters.tables import ReleasedDrafter, Tables


@dataclass(frozen=True)
class Eagle:
    taps: Sequence[int] | None  # None: an early, a middle and a late layer
    sights: Sequence[Sight]
    drafts: int
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    feeds_back_normed: bool = False
    norm_before_head: bool = True
    embedding_scale: float = 1.0
    softcap: float = 0.0


def default_taps(target_layers: int) -> tuple[int, ...]:
    return 2, target_layers // 2, target_layers - 3


class PairLayer(Layer):
    def __init__(self, sizes: Sizes, sight: Sight, norm_before_residual: bool) -> None:
        super().__init__(sizes, 0, sight)
        self.self_attn = SelfAttention(sizes, 2 * sizes.hidden, 0, sight)
        self.hidden_norm, self.norm_before_residual = Norm(sizes.hidden, sizes.epsilon), norm_before_residual

    def join(self, positions: Tensor, embeddings: Tensor, states: Tensor) -> Tensor:
        normed = self.hidden_norm(states)
        attended = self.self_attn(positions, torch.cat([self.input_layernorm(embeddings), normed], -1))
        return self.after_attention(normed if self.norm_before_residual else states, attended)


class Eagle3(ReleasedDrafter):
    def __init__(self, sizes: Sizes, tables: Tables, options: Eagle) -> None:
        super().__init__(sizes, tables)
        self.options, self.taps = options, tuple(options.taps or ())
        count, hidden, epsilon = len(self.taps) or 3, sizes.hidden, sizes.epsilon
        self.input_norm = Norm(count * hidden, epsilon) if options.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(
            Norm(hidden, epsilon) if options.fc_norm else nn.Identity() for _ in range(count)
        )
        self.fc, self.norm = Linear(count * hidden, hidden, bias=False), Norm(hidden, epsilon)
        first = PairLayer(sizes, options.sights[0], options.norm_before_residual)
        self.layers = nn.ModuleList(
            [first, *(Layer(sizes, i, each) for i, each in enumerate(options.sights) if i)]
        )

    def draft_counts(self) -> tuple[int, None]:
        return self.options.drafts, None

    def choose_taps(self, target_layers: int) -> tuple[int, ...]:
        return self.taps or default_taps(target_layers)

    def propose(self, stage: Stage, drafts: int) -> None:
        def decode(rows: Node, tokens: Node, states: Node) -> Node:
            return stage.run(self.decode, rows, self.embed(stage, rows, tokens), states)

        def draft(rows: Node, outputs: Node) -> Node:
            normed = stage.run(self._normed, rows, outputs) if self.options.norm_before_head else outputs
            logits = self.logits(stage, rows, normed)
            if self.options.softcap:
                logits = stage.run(self._capped, rows, logits)
            stage.draft(rows, logits, ids=self.token_ids())
            return normed if self.options.feeds_back_normed else outputs

        accepted, taps = stage.accepted(self.sizes.hidden)
        draft_from_pairs(stage, drafts, accepted, stage.run(self.features, accepted, *taps), decode, draft)

    def features(self, positions: Tensor | None, *taps: Tensor) -> Tensor:
        parts = self.input_norm(torch.cat(taps, -1)).chunk(len(taps), -1)
        return self.fc(torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], -1))

    def decode(self, positions: Tensor, embeddings: Tensor, states: Tensor) -> Tensor:
        if self.options.embedding_scale != 1:
            embeddings = embeddings * self.options.embedding_scale
        for layer in self.layers:
            if isinstance(layer, PairLayer):
                states = layer.join(positions, embeddings, states)
            else:
                states = layer(positions, states)
        return states

    def _normed(self, positions: Tensor, states: Tensor) -> Tensor:
        return self.norm(states)

    def _capped(self, positions: Tensor, logits: Tensor) -> Tensor:
        return softcapped(logits, self.options.softcap)
