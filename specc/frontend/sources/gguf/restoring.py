"""Undoes what llama.cpp's converter did to a tensor. Its role is its name within its block."""

import torch
from torch import Tensor

from specc.frontend.sources.gguf.configs import Settings
from specc.ir.lazy import Gathered, lazy, read


def _reordered(stored: Tensor, order: Tensor, dim: int = 0) -> Tensor:
    gathered = lazy(Gathered(stored, dim, order))
    return gathered if stored.ndim > 1 else read(gathered)


def unchanged(role: str, stored: Tensor, config: Settings) -> Tensor:
    return stored


def paired_rope(role: str, stored: Tensor, config: Settings) -> Tensor:
    """llama.cpp rotates neighbours, where transformers rotates one half of a head with the other."""
    if role.startswith(("attn_q.", "attn_k.")):
        stored = _reordered(
            stored, torch.arange(len(stored)).view(-1, config["head_dim"] // 2, 2).mT.flatten()
        )
    return stored


def norms_from_one(role: str, stored: Tensor, config: Settings) -> Tensor:
    """The file has 1 + w."""
    is_shifted = "norm" in role and role != "ssm_norm.weight"
    return stored.float() - 1 if is_shifted else stored


def delta_net(role: str, stored: Tensor, config: Settings) -> Tensor:
    return stored.neg().log() if role == "ssm_a" else norms_from_one(role, stored, config)


def tiled_delta_net(role: str, stored: Tensor, config: Settings) -> Tensor:
    """The file has every key head's first value head, then every second one. transformers groups them."""
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def places(count: int) -> Tensor:
        return torch.arange(count).view(-1, key_heads, count // heads).transpose(0, 1).flatten()

    part = role.partition(".")[0] if key_heads != heads else None
    if part in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        stored = _reordered(stored, places(len(stored)))
    elif part in ("attn_qkv", "ssm_conv1d"):
        rows, first = torch.arange(len(stored)), 2 * key_heads * config["linear_key_head_dim"]
        stored = _reordered(stored, torch.cat([rows[:first], first + places(len(rows[first:]))]))
    elif part == "ssm_out":
        stored = _reordered(stored, places(stored.shape[1]), dim=1)
    return delta_net(role, stored, config)


def transposed_experts(role: str, stored: Tensor, config: Settings) -> Tensor:
    return lazy(stored).mT if role == "ffn_down_exps.weight" else stored


# The rest make one of transformers' tensors from two in the file.


def stacked_experts(gate: Tensor, up: Tensor, config: Settings) -> Tensor:
    return torch.cat([lazy(gate), lazy(up)], 1)


def interleaved_experts(gate: Tensor, up: Tensor, config: Settings) -> Tensor:
    both = torch.stack([lazy(gate), lazy(up)], 2).flatten(1, 2)
    return both.mT if both.ndim == 3 else both


def stacked_rows(first: Tensor, second: Tensor, config: Settings) -> Tensor:
    return torch.cat([lazy(first), lazy(second)])


def by_key_head(qkv: Tensor, gate: Tensor, config: Settings) -> Tensor:
    """Qwen3-Next keeps together the queries, keys, values and gates of each key head."""
    heads = config["linear_num_key_heads"]
    keys = heads * config["linear_key_head_dim"]
    parts = [each.chunk(heads) for each in (*lazy(qkv).split([keys, keys, len(gate)]), lazy(gate))]
    return torch.cat([each for head in zip(*parts, strict=True) for each in head])
