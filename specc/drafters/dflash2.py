"""DFlash2: DFlash with short convolutions along the block, and a selector that links slots' candidates."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from specc.drafters.dflash import BlockConfig, DFlash, Slots
from specc.drafters.layers import Layer, Linear, Sight, Sizes, earlier
from specc.drafters.stage import Stage
from specc.drafters.tables import Tables


@dataclass(frozen=True)
class Extras:
    reach: int  # slots that a convolution reads, its own included
    group: int  # columns that share a slot's own adjustment of the coefficients
    rank: int
    candidates: int


class Convolutions(nn.Module):
    """One before a sublayer and one after it. The sublayer's input adjusts the coefficients of both."""

    def __init__(self, hidden: int, extras: Extras) -> None:
        super().__init__()
        self.extras = extras
        self.base_kernel = nn.Parameter(torch.zeros(2, extras.reach, hidden))
        self.kernel_projection = Linear(hidden, 2 * extras.reach * hidden // extras.group, bias=False)

    def forward(self, sublayer: nn.Module, x: Tensor, *leading: Tensor) -> Tensor:
        adjustments = self.kernel_projection(x).repeat_interleave(self.extras.group, -1)
        coefficients = adjustments.unflatten(-1, self.base_kernel.shape)
        return self._mix(sublayer(*leading, self._mix(x, coefficients, 0)), coefficients, 1)

    def _mix(self, x: Tensor, adjustments: Tensor, side: int) -> Tensor:
        terms = [
            (self.base_kernel[side, back].float() + adjustments[:, :, side, back])
            * (earlier(x, back) if back else x)
            for back in range(self.extras.reach)
        ]
        return sum(terms[1:], terms[0])


class ConvolvedLayer(Layer):
    def __init__(self, sizes: Sizes, number: int, sight: Sight, extras: Extras) -> None:
        super().__init__(sizes, number, sight)
        self.attention_conv, self.mlp_conv = (
            Convolutions(sizes.hidden, extras),
            Convolutions(sizes.hidden, extras),
        )

    def forward(self, positions: Tensor, states: Tensor) -> Tensor:
        states = states + self.attention_conv(self.self_attn, self.input_layernorm(states), positions)
        return states + self.mlp_conv(self.mlp, self.post_attention_layernorm(states))


class Selector(nn.Module):
    def __init__(self, hidden: int, vocabulary: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.zeros(vocabulary, rank))
        self.successor_codebook = nn.Parameter(torch.zeros(vocabulary, rank))
        self.hidden_projection = Linear(hidden, rank, bias=False)


class DFlash2(DFlash):
    def __init__(self, sizes: Sizes, tables: Tables, block: BlockConfig, extras: Extras) -> None:
        super().__init__(sizes, tables, block)
        self.extras = extras
        self.layers = nn.ModuleList(
            ConvolvedLayer(sizes, i, sight, extras) for i, sight in enumerate(block.sights)
        )
        self.candidate_selector = Selector(sizes.hidden, tables.vocabulary, extras.rank)

    def choose(self, stage: Stage, drafts: int, slots: Slots) -> None:
        shortlists = stage.run(self._shortlist, slots.rows, slots.states, slots.logits)
        for _ in range(drafts):
            rows = stage.step()
            ids, *rest = (stage.at(each, slots.rows, rows) for each in shortlists)
            stage.draft(rows, stage.run(self._link, rows, stage.tokens(rows), *rest), ids=ids)

    def _shortlist(self, positions: Tensor, states: Tensor, logits: Tensor) -> list[Tensor]:
        """All that does not depend on the token before, for every slot at once."""
        selector, (scores, ids) = self.candidate_selector, logits.topk(self.extras.candidates)
        successors = selector.successor_codebook[ids].float() * selector.hidden_projection(states)[:, :, None]
        return [ids, scores, successors.flatten(2)]

    def _link(self, positions: Tensor, tokens: Tensor, scores: Tensor, successors: Tensor) -> Tensor:
        predecessor = self.candidate_selector.predecessor_codebook[tokens].float()
        return scores + (successors.unflatten(-1, (-1, self.extras.rank)) * predecessor[:, :, None]).sum(-1)
