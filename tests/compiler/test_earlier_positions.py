"""Shifts, padded convolutions and hashes of the last ids, through chunks, decoding and trees."""

import numpy as np
import pytest
import torch
from decoders import WIDTH, Decoder
from kit import greedy, logits_through, tokens
from torch import nn
from torch.nn import functional

import specc

RESTART = 3


class LooksBack(Decoder):
    def __init__(self):
        super().__init__(layers=1)
        self.depthwise = nn.Conv1d(WIDTH, WIDTH, 2, dilation=2, groups=WIDTH)
        self.grouped = nn.Conv1d(WIDTH, WIDTH, 2, groups=4)
        self.start, self.ngrams = nn.Parameter(torch.randn(1, 1, WIDTH)), nn.Embedding(97, WIDTH // 2)

    def hashes(self, ids):
        """Of the last three ids, as far back as the last restart."""
        text = torch.cat([ids.new_full((1, 2), RESTART), ids], 1)
        places = torch.arange(text.shape[1])
        restart = torch.where(text == RESTART, places, 0).cummax(1).values[:, 2:]
        oldest = torch.where(places[2:] - restart >= 2, text[:, :-2], RESTART)
        mixed = ids * 12_345_678_901_237 ^ text[:, 1:-1] * 9_876_543_210_987 ^ oldest * 1_234_577
        return mixed[..., None] % torch.tensor([97, 89])

    def embed(self, ids):
        x = super().embed(ids) + self.ngrams(self.hashes(ids)).flatten(2)
        x = x + torch.cat([self.start, x[:, :-1]], 1) + functional.pad(x.tanh(), (0, 0, 2, -2))
        padded = functional.pad(x.mT, (3, 0))
        x = padded[..., 1:].unfold(2, 3, 1).amax(-1).mT - padded[..., 1 : ids.shape[1] + 1].mT
        return self.grouped(self.depthwise(functional.pad(x.mT, (3, 0)))).mT


def test_earlier_positions_are_kept_between_rounds():
    source, text = LooksBack(), [each if each % 5 else RESTART for each in tokens(50)]
    with specc.compile(source, backend="torch") as model:
        expected = source(torch.tensor([text]))[0].detach()
        np.testing.assert_allclose(
            logits_through(model, text, [1, 1, 20, 1, 27], (0, 1)), expected, atol=1e-4
        )
        prompt = text[:9] * 3  # so that there are drafts
        assert model.generate(prompt, max_tokens=12, draft_tokens=4).token_ids == greedy(source, prompt, 12)


def test_a_hash_of_the_whole_text_is_refused():
    source = LooksBack()
    source.hashes = lambda ids: ids.cumsum(1)[..., None] % torch.tensor([97, 89])
    with pytest.raises(specc.SpeccError, match="cumsum mixes positions"):
        specc.compile(source, backend="torch")
