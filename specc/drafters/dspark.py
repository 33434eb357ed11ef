"""DSpark (arXiv 2607.05147): DFlash, then a small serial correction by the token before, and a confidence."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from specc.drafters.dflash import BlockConfig, DFlash, Slots
from specc.drafters.layers import Linear, Sizes
from specc.drafters.stage import Stage
from specc.drafters.tables import Tables

MARKOV_KINDS = ("vanilla", "gated", "rnn")


@dataclass(frozen=True)
class DSparkHeads:
    rank: int  # 0: no correction
    kind: str
    has_confidence: bool
    confidence_sees_token: bool


class Markov(nn.Module):
    def __init__(self, hidden: int, tables: Tables, rank: int, kind: str) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(tables.vocabulary, rank)
        self.markov_w2 = Linear(rank, tables.draft_vocabulary, bias=False)
        self.gate_proj = Linear(hidden + rank, rank) if kind == "gated" else None
        self.joint_proj = Linear(2 * rank + hidden, 3 * rank) if kind == "rnn" else None

    def forward(self, token: Tensor, state: Tensor, memory: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """What `markov_w2` turns into a bias, and the memory for the next step if there is one."""
        if self.gate_proj is not None:
            return self.gate_proj(torch.cat([state, token], -1)).sigmoid() * token, []
        if self.joint_proj is None:
            return token, []
        memory = token * 0 if memory is None else memory
        keep, update, output = self.joint_proj(torch.cat([memory, token, state], -1)).chunk(3, -1)
        return output.tanh(), [keep.sigmoid() * memory + (1 - keep.sigmoid()) * update.tanh()]


class DSpark(DFlash):
    def __init__(self, sizes: Sizes, tables: Tables, block: BlockConfig, heads: DSparkHeads) -> None:
        super().__init__(sizes, tables, block)
        self.heads = heads
        self.markov_head = Markov(sizes.hidden, tables, heads.rank, heads.kind) if heads.rank else None
        seen = sizes.hidden + heads.rank * heads.confidence_sees_token
        self.confidence_head = nn.ModuleDict({"proj": Linear(seen, 1)} if heads.has_confidence else {})

    @property
    def is_recurrent(self) -> bool:
        return self.markov_head is not None and self.heads.kind == "rnn"

    def choose(self, stage: Stage, drafts: int, slots: Slots) -> None:
        rows, memory = stage.step(), []
        if self.is_recurrent and self.idle_slots:  # it was trained to step over the anchor's slot too
            idle = stage.at(slots.block_states, slots.block, rows)
            memory = [stage.run(self.first_memory, rows, stage.tokens(rows), idle)]
        for step in range(drafts):
            if step:
                last, rows = rows, stage.step()
                memory = [stage.at(each, last, rows, -1) for each in memory]
            state, base = (stage.at(each, slots.rows, rows) for each in (slots.states, slots.logits))
            logits, *memory = stage.run(self.correct, rows, stage.tokens(rows), state, base, *memory)
            confidence = memory.pop() if self.heads.has_confidence else None
            stage.draft(rows, logits, confidence, ids=self.token_ids())

    def first_memory(self, positions: Tensor | None, tokens: Tensor, state: Tensor) -> Tensor:
        assert self.markov_head is not None
        return self.markov_head(self.markov_head.markov_w1(tokens).float(), state, None)[1][0]

    def correct(
        self,
        positions: Tensor | None,
        tokens: Tensor,
        state: Tensor,
        logits: Tensor,
        memory: Tensor | None = None,
    ) -> list[Tensor]:
        """The logits, then the memory and the confidence where there are any."""
        seen, rest = [state], []
        if self.markov_head is not None:
            token = self.markov_head.markov_w1(tokens).float()
            correction, rest = self.markov_head(token, state, memory)
            logits = logits + self.markov_head.markov_w2(correction)
            seen += [token] * self.heads.confidence_sees_token
        confidences = [each(torch.cat(seen, -1)).sigmoid() for each in self.confidence_head.values()]
        return [logits, *rest, *confidences]
