"""XPress: DFlash, then a small causal refiner that adds a bias to each slot's logits.

Its authors resolve a block by Jacobi iteration. Drafting slot by slot gives that iteration's fixed point.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.nn import functional

from specc.drafters.dflash import BlockConfig, DFlash, Slots
from specc.drafters.layers import Linear, Sizes
from specc.drafters.stage import Stage
from specc.drafters.tables import Tables


class Refiner(nn.Module):
    def __init__(self, hidden: int, tables: Tables, slots: int, rank: int, ratio: int) -> None:
        super().__init__()
        self.token_embed = nn.Embedding(tables.vocabulary, rank)
        self.down_h, self.down_g = Linear(hidden, rank, bias=False), Linear(hidden, rank, bias=False)
        self.in_proj = Linear(3 * rank, rank, bias=False)
        self.mix_l = nn.Parameter(torch.zeros(rank, slots, slots))  # by channel, reading slot and slot read
        self.mlp_gate = Linear(rank, rank * ratio, bias=False)
        self.mlp_up = Linear(rank, rank * ratio, bias=False)
        self.mlp_down = Linear(rank * ratio, rank, bias=False)
        self.readout = Linear(rank, tables.draft_vocabulary, bias=False)


class XPress(DFlash):
    """A slot's `memory` has, for every slot, the sum of what the slots so far have sent it."""

    def __init__(self, sizes: Sizes, tables: Tables, block: BlockConfig, rank: int, ratio: int) -> None:
        super().__init__(sizes, tables, block)
        self.rank, self.refiner_head = rank, Refiner(sizes.hidden, tables, block.size, rank, ratio)

    def choose(self, stage: Stage, drafts: int, slots: Slots) -> None:
        own, summands = stage.run(self._project, slots.block, slots.block_states)
        anchors = rows = stage.step()
        nothing, count = torch.zeros(self.rank + 1), drafts + self.idle_slots
        terms = [stage.at(summands, slots.block, anchors, slot, nothing) for slot in range(count)]
        mean = stage.run(self._mean, anchors, *terms)
        memory: list[Node] = []
        for slot in range(count):
            step = slot - self.idle_slots  # -1 at the anchor's slot, which predicts nothing but is read
            if step > 0:
                last, rows = rows, stage.step()
                mean, *memory = (stage.at(each, last, rows, -1) for each in (mean, *memory))
            back = min(step, 0)
            inputs = stage.tokens(rows, back), stage.at(own, slots.block, rows, back + self.idle_slots), mean
            mixed, *memory = stage.run(partial(self._mix, slot), rows, *inputs, *memory)
            if step >= 0:
                logits = stage.run(self._refine, rows, mixed, stage.at(slots.logits, slots.rows, rows))
                stage.draft(rows, logits, ids=self.token_ids())

    def _project(self, positions: Tensor, states: Tensor) -> list[Tensor]:
        """The second ends in a 1, which counts the block's rows: a round may run fewer than all."""
        shared = self.refiner_head.down_g(states)
        return [self.refiner_head.down_h(states), torch.cat([shared, shared[..., :1] * 0 + 1], -1)]

    def _mean(self, positions: Tensor, *terms: Tensor) -> Tensor:
        total = sum(terms[1:], terms[0])
        return total[..., :-1] / total[..., -1:]

    def _mix(
        self, slot: int, positions: Tensor, tokens: Tensor, own: Tensor, mean: Tensor, *memory: Tensor
    ) -> list[Tensor]:
        head = self.refiner_head
        x = head.in_proj(torch.cat([own, mean, head.token_embed(tokens).float()], -1))
        sent = sum(memory, (x[:, :, None] * head.mix_l[:, :, slot].T.float()).flatten(2))
        return [x + sent[..., slot * self.rank : (slot + 1) * self.rank], sent]

    def _refine(self, positions: Tensor, x: Tensor, logits: Tensor) -> Tensor:
        head = self.refiner_head
        return logits + head.readout(x + head.mlp_down(functional.silu(head.mlp_gate(x)) * head.mlp_up(x)))
