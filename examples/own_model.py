"""Exports a decoder written with no cache and no knowledge of specc, compiles it and generates from it."""

import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import specc


class Decoder(nn.Module):
    def __init__(self, vocabulary=256, width=64, heads=4, positions=128):
        super().__init__()
        self.heads = heads
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(positions, width)
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return self.head(x + self.mlp(x))


with tempfile.TemporaryDirectory() as folder:
    example, archive = torch.zeros(1, 8, dtype=torch.long), Path(folder) / "model.pt"
    exported = torch.export.export(
        Decoder().eval(), (example,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},)
    )
    torch.export.save(exported, archive)

    with specc.compile(archive) as model:
        for drafts in (0, 4):
            result = model.generate([1, 2, 3], max_tokens=16, temperature=0.8, seed=7, draft_tokens=drafts)
            print(result.token_ids)
