"""Decoders as people write them for themselves: no cache, no config, no knowledge of specc."""

import math

import torch
from kit import VOCABULARY
from torch import nn
from torch.nn import functional

WIDTH, HEADS, POSITIONS = 40, 4, 70


def split_heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


class Decoder(nn.Module):
    """Subclasses choose how positions enter and how attention is spelled."""

    def __init__(self, layers=2):
        super().__init__()
        torch.manual_seed(1)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(POSITIONS, WIDTH))
        self.register_buffer("lower", torch.ones(POSITIONS, POSITIONS).tril())
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(layers))
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(layers))
        self.out = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(layers))
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 50), nn.GELU(), nn.Dropout(0.1), nn.Linear(50, WIDTH))
            for _ in range(layers)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)
        for layer in self.qkv:
            nn.init.normal_(layer.weight, std=0.25)
        self.eval()

    def embed(self, ids):
        return self.embedding(ids) + self.positions[: ids.shape[1]]

    def attend(self, q, k, v):
        length = q.shape[2]
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
        return scores.masked_fill(self.lower[:length, :length] == 0, -math.inf).softmax(-1) @ v

    def forward(self, ids):
        x = self.embed(ids)
        for norm, qkv, out, mlp in zip(self.norms, self.qkv, self.out, self.mlps, strict=True):
            y = norm(x)
            mixed = self.attend(*map(split_heads, qkv(y).chunk(3, -1)))
            x = x + out(mixed.transpose(1, 2).flatten(2)) + mlp(y)
        return self.head(x)


class Sinusoidal(Decoder):
    def embed(self, ids):
        angles = torch.arange(ids.shape[1])[:, None] * torch.exp(torch.arange(0, WIDTH, 2) * -0.2)
        return self.embedding(ids) * 1.5 + torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

    def attend(self, q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


class Windowed(Decoder):
    """The window is longer than the compiler's own check."""

    def attend(self, q, k, v):
        at = torch.arange(q.shape[2])
        distance = at[:, None] - at
        bias = torch.where((distance >= 0) & (distance < 41), 0.0, -1e9)
        scores = 5 * torch.tanh(torch.einsum("bhqd,bhkd->bhqk", q, k) * 0.06)
        return torch.einsum("bhqk,bhkd->bhqd", functional.softmax(scores + bias, dim=-1), v)


class ComplexRotary(Decoder):
    def embed(self, ids):
        return self.embedding(ids)

    def attend(self, q, k, v):
        length = q.shape[2]
        angles = torch.outer(torch.arange(length).float(), 0.4 ** torch.arange(q.shape[-1] // 2))
        turns = torch.polar(torch.ones_like(angles), angles)
        q, k = (
            torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) * turns).flatten(
                3
            )
            for x in (q, k)
        )
        mask = torch.full((length, length), -math.inf).triu(1)
        return (q @ k.mT * 0.3 + mask).softmax(-1) @ v


class Stock(nn.Module):
    """Made of torch's own layers."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(2)
        self.embedding, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 64, batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, VOCABULARY)
        self.eval()

    def forward(self, ids):
        x = self.embedding(ids) + self.positions(torch.arange(ids.shape[1]))
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.head(self.layers(x, mask=mask, is_causal=True))


def export(module, path, length=torch.export.Dim.DYNAMIC):
    example = (torch.zeros(1, 8, dtype=torch.long),)
    torch.export.save(torch.export.export(module, example, dynamic_shapes=({1: length},)), path)
    return path
