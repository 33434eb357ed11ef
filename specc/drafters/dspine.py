"""DSpine (arXiv 2609.36173): a causal DFlash in which each layer ends with a message from the slot before.

A message depends on a code, which is a slot's guess at its own token. Drafting redoes the last layer's
message from the token that was drafted, and scores the slot's likeliest candidates again.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.drafters.dflash import BlockConfig, DFlash
from specc.drafters.layers import Linear, Sizes, after_first, earlier
from specc.drafters.stage import Stage
from specc.drafters.tables import Tables


@dataclass(frozen=True)
class BridgeConfig:
    code_size: int
    rank: int
    epsilon: float
    layers: Collection[int]  # those that end in a message, the last among them
    candidates: int
    residual_rank: int  # of what a drafted token adds to its message; 0 for nothing


class Bridge(nn.Module):
    def __init__(self, config: BridgeConfig, hidden: int, layers: int, vocabulary: int) -> None:
        super().__init__()
        self.config, size, rank = config, config.code_size, config.rank
        self.codebook = nn.Parameter(torch.zeros(vocabulary, size))
        self.early_read_weights = nn.Parameter(torch.zeros(layers - 1, size, hidden))
        self.read_weight = nn.Parameter(torch.zeros(size, hidden))
        self.gate, self.predecessor_gate = Linear(size, rank), Linear(size, rank, bias=False)
        self.prev = Linear(size, rank, bias=False)
        self.feature_write_weights = nn.Parameter(torch.zeros(layers, hidden, rank))
        self.out = Linear(rank, size, bias=False)  # stored, but only for a variant that is refused
        if config.residual_rank:
            self.terminal_residual_embedding = nn.Parameter(torch.zeros(vocabulary, config.residual_rank))
            self.terminal_residual_projection = nn.Parameter(torch.zeros(rank, config.residual_rank))

    def code_of(self, tokens: Tensor) -> Tensor:
        return self.codebook[tokens].float() * self.config.code_size**0.5

    def guess(self, layer: int, states: Tensor) -> Tensor:
        is_last, epsilon = layer == len(self.early_read_weights), self.config.epsilon
        weight = self.read_weight if is_last else self.early_read_weights[layer]
        code = functional.linear(states / (_rms(states) + epsilon), weight.float())
        return code / (_rms(code) + epsilon / self.config.code_size**0.5)

    def deliver(self, layer: int, states: Tensor, gates: Tensor, sent: Tensor) -> Tensor:
        """`sent` is `send` of the slot before, and `gates` the receiver's."""
        their_gates, values = sent.chunk(2, -1)
        message = (gates + their_gates).sigmoid() * values
        return states + _rms(states) * functional.linear(message, self.feature_write_weights[layer].float())

    def send(self, codes: Tensor, tokens: Tensor | None = None) -> Tensor:
        values = self.prev(codes)
        if tokens is not None and self.config.residual_rank:
            residual = self.terminal_residual_embedding[tokens].float()
            values = values + functional.linear(residual, self.terminal_residual_projection.float())
        return torch.cat([self.predecessor_gate(codes), values], -1)


class DSpine(DFlash):
    def __init__(self, sizes: Sizes, tables: Tables, block: BlockConfig, bridge: BridgeConfig) -> None:
        super().__init__(sizes, tables, block)
        self.selected_prefix_bridge = Bridge(bridge, sizes.hidden, len(self.layers), tables.vocabulary)

    def propose(self, stage: Stage, drafts: int) -> None:
        block, tokens = stage.block(self.idle_slots, self.block.mask_token)
        outputs = stage.run(self._denoise, block, self.embed(stage, block, tokens), tokens)
        slots, _ = stage.block()
        normed, *receiver = (stage.at(each, block, slots, self.idle_slots) for each in outputs)
        ids = stage.run(self._shortlist, slots, stage.head(normed))
        by_slot = [ids, stage.head_rows(ids), *receiver]
        for _ in range(drafts):
            rows = stage.step()
            ids, *inputs = (stage.at(each, slots, rows) for each in by_slot)
            stage.draft(rows, stage.run(self._rescore, rows, stage.tokens(rows), *inputs), ids=ids)

    def _denoise(self, positions: Tensor, embeddings: Tensor, tokens: Tensor) -> list[Tensor]:
        """The block's normed states, and the last layer's states and gates before its message."""
        bridge, states = self.selected_prefix_bridge, self.first_states(embeddings)
        is_guessed = after_first(states)
        anchor_codes = (1 - is_guessed) * bridge.code_of(tokens)
        for number, layer in enumerate(self.layers):
            states = before = layer(positions, states)
            if number in bridge.config.layers:
                codes = is_guessed * bridge.guess(number, before) + anchor_codes
                gates = bridge.gate(codes)
                states = bridge.deliver(number, before, gates, earlier(bridge.send(codes), 1))
        return [self.norm(states), before, gates]

    def _shortlist(self, positions: Tensor, logits: Tensor) -> Tensor:
        return logits.topk(self.selected_prefix_bridge.config.candidates).indices

    def _rescore(
        self, positions: Tensor, tokens: Tensor, head_rows: Tensor, states: Tensor, gates: Tensor
    ) -> Tensor:
        bridge = self.selected_prefix_bridge
        sent = bridge.send(bridge.code_of(tokens), tokens)
        normed = self.norm(bridge.deliver(len(self.layers) - 1, states, gates, sent))
        return (head_rows.unflatten(-1, (-1, self.sizes.hidden)) * normed[:, :, None]).sum(-1)


def _rms(x: Tensor) -> Tensor:
    return x.square().mean(-1, keepdim=True).sqrt()
