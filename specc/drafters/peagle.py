"""P-EAGLE: EAGLE-3's layers, drafting a whole block in the pass that absorbs the accepted rows.

The rows after them hold a mask token and a learned stand-in for the target's states.
"""

from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from specc.drafters.eagle3 import Eagle, Eagle3
from specc.drafters.layers import Sizes
from specc.drafters.stage import Stage
from specc.drafters.tables import Tables
from specc.frontend.sources.messages import refusal
from specc.frontend.sources.source import Source

UNSTATED = -1


class PEagle(Eagle3):
    def __init__(self, sizes: Sizes, tables: Tables, options: Eagle, mask_token: int = UNSTATED) -> None:
        super().__init__(sizes, tables, options)
        self.mask_token, self.mask_hidden = mask_token, nn.Parameter(torch.zeros(1, 1, self.fc.in_features))

    def fit_target(self, target: Source) -> None:
        """SpecForge does not save the mask token. Unless told another, it takes the first of these."""
        if self.mask_token != UNSTATED:
            return
        choices: list[Any] = []
        if text := target.text:
            tokenizer = Tokenizer.from_str(text.tokenizer_json)
            names = (text.special_tokens.get(f"{role}_token") for role in ("mask", "pad", "eos", "unk"))
            mask, *others = (name and tokenizer.token_to_id(name) for name in names)
            choices = [mask, tokenizer.get_vocab_size(), *others]
        if not (usable := [each for each in choices if each in range(self.tables.vocabulary)]):
            raise refusal(
                f"the drafter {self.name}",
                "does not name its mask token, and no tokenizer suggests one",
                "add mask_token_id to its config.json",
            )
        self.mask_token = usable[0]

    def mask_state(self) -> Tensor:
        return self.features(None, *self.mask_hidden.float().chunk(len(self.fc_norm), -1))

    def propose(self, stage: Stage, drafts: int) -> None:
        real, taps = stage.accepted(self.sizes.hidden)
        pairs = stage.extended(real)
        states = stage.at(stage.run(self.features, real, *taps), real, pairs, missing=self.mask_state())
        embedded = self.embed(stage, real, stage.tokens(real, 1))
        table = stage.embedding_table() if self.embed_tokens is None else self.embed_tokens.weight
        embeddings = stage.at(embedded, real, pairs, missing=table[self.mask_token])
        outputs, (slots, _) = stage.run(self.decode, pairs, embeddings, states), stage.block()
        logits = self.logits(
            stage, slots, stage.run(self._normed, slots, stage.at(outputs, pairs, slots, -1))
        )
        for _ in range(drafts):
            rows = stage.step()
            stage.draft(rows, stage.at(logits, slots, rows), ids=self.token_ids())
