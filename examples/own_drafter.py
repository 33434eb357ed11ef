"""Defines a drafter outside specc and compiles it: python examples/own_drafter.py [TARGET]

Like Medusa, it guesses each draft from the target's last state with a head of its own. These heads are
untrained, so the compiler warns that few drafts are accepted. The output is the target's all the same.
"""

import sys

import torch
from torch import nn
from transformers import AutoConfig

import specc
from specc.drafters import Drafter


class Heads(Drafter):
    def __init__(self, width, target_layers, count=3):
        super().__init__()
        self.width, self.taps = width, (target_layers,)
        self.heads = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def draft_counts(self):
        return len(self.heads), len(self.heads)

    def guess(self, positions, state):
        state = torch.rms_norm(state, [self.width])
        return [state + nn.functional.silu(head(state)) for head in self.heads]

    def propose(self, stage, drafts):
        accepted, (states,) = stage.accepted(self.width)
        anchors = stage.step()
        # The target has not read the anchor, so its newest state is one position back.
        guesses = stage.run(self.guess, anchors, stage.at(states, accepted, anchors, -1))
        for step in range(drafts):
            rows = stage.step()
            stage.draft(rows, stage.head(stage.at(guesses[step], anchors, rows, -step)))


target = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
config = AutoConfig.from_pretrained(target)
with specc.compile(target, draft=Heads(config.hidden_size, config.num_hidden_layers)) as model:
    for drafts in (0, 3):
        print(model.generate([1, 2, 3], max_tokens=16, draft_tokens=drafts).token_ids)
