"""The transformer parts that released drafters share. Tensors are `[1, T, ...]` and float32."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

# These read other rows, so only the compiler can run them.
_LIBRARY = torch.library.Library("specc", "DEF")
_LIBRARY.define(
    "cached_attention(Tensor query, Tensor key, Tensor value, "
    "int layer, int window, bool causal, bool anchored) -> Tensor"
)
_LIBRARY.define("earlier_rows(Tensor x, int back) -> Tensor")
for _name in ("cached_attention", "earlier_rows"):
    torch.library.register_fake(
        f"specc::{_name}", lambda first, *_: first.new_empty(first.shape), lib=_LIBRARY
    )


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layer: int,
    window: int = 0,
    causal: bool = True,
    anchored: bool = False,
) -> Tensor:
    """Adds `key` and `value` to the layer's cache, then attends over it. All are `[1, T, heads, size]`.

    If not `causal`, a row also sees the later rows of the same call. With a `window`, it sees only keys
    fewer than that many positions away; if `anchored`, the call's rows and that many positions before
    them. Returns `[1, T, heads * size]`.
    """
    by_head = (each.transpose(1, 2) for each in (query, key, value))
    return (
        torch.ops.specc.cached_attention(*by_head, layer, window, causal, anchored).transpose(1, 2).flatten(2)
    )


def earlier(x: Tensor, back: int) -> Tensor:
    """`x` as it is `back` positions before each row, or zeros where this call has no such row."""
    return torch.ops.specc.earlier_rows(x, back)


def after_first(x: Tensor) -> Tensor:
    """`[1, T, 1]`: 0 at a sequence's first row of this call, and 1 at the others."""
    return earlier(x[..., :1] * 0 + 1, 1)


def softcapped(logits: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(logits / cap) if cap else logits


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
}


class Sight(NamedTuple):
    """The last arguments of `attend`."""

    window: int = 0
    causal: bool = True
    anchored: bool = False


@dataclass(frozen=True)
class LayerStyle:
    """How a layer departs from Llama's."""

    activation: str = "silu"
    interleaved_rope: bool = False  # it rotates neighbouring columns, not those half a head apart
    unscaled_scores: bool = False
    value_scale: float = 1.0
    value_norm: bool = False
    keys_as_values: bool = False  # one projection makes both
    sandwich_norms: bool = False  # a norm after each sublayer too, and a scale on the layer's output


@dataclass(frozen=True)
class Sizes:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    attention_bias: bool
    head_norms: bool
    frequencies: Tensor  # of RoPE, after any scaling
    rope_gain: float
    rope_settings: Mapping[str, Any]  # as a config spells them
    style: LayerStyle = LayerStyle()
    sliding: "Sizes | None" = None  # of the layers with a window, if their RoPE differs


class Linear(nn.Linear):
    """Keeps the checkpoint's precision in its weights, and computes in float32."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.float(), None if self.bias is None else self.bias.float())


class Norm(nn.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(torch.ones(width)), epsilon

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.epsilon)


class Mlp(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[sizes.style.activation]
        self.gate_proj = Linear(sizes.hidden, sizes.intermediate, bias=False)
        self.up_proj = Linear(sizes.hidden, sizes.intermediate, bias=False)
        self.down_proj = Linear(sizes.intermediate, sizes.hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class SelfAttention(nn.Module):
    def __init__(self, sizes: Sizes, inputs: int, number: int, sight: Sight) -> None:
        super().__init__()
        self.sizes = sizes.sliding if sight.window and sizes.sliding else sizes
        self.number, self.sight = number, sight
        self.attend: Callable[..., Tensor] = attend  # training puts its own here
        size, bias = sizes.head_size, sizes.attention_bias
        self.q_proj = Linear(inputs, sizes.heads * size, bias)
        self.k_proj = Linear(inputs, sizes.kv_heads * size, bias)
        self.v_proj = None if sizes.style.keys_as_values else Linear(inputs, sizes.kv_heads * size, bias)
        self.o_proj = Linear(sizes.heads * size, sizes.hidden, bias)
        self.q_norm = Norm(size, sizes.epsilon) if sizes.head_norms else nn.Identity()
        self.k_norm = Norm(size, sizes.epsilon) if sizes.head_norms else nn.Identity()

    def entries(self, positions: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        style, keys = self.sizes.style, self._by_head(self.k_proj(x))
        values = keys if self.v_proj is None else self._by_head(self.v_proj(x))
        if style.value_norm:
            values = functional.rms_norm(values, values.shape[-1:], None, self.sizes.epsilon)
        if style.value_scale != 1:
            values = values * style.value_scale
        return self._rotated(positions, self.k_norm(keys)), values

    def forward(self, positions: Tensor, x: Tensor) -> Tensor:
        queries = self._rotated(positions, self.q_norm(self._by_head(self.q_proj(x))))
        if self.sizes.style.unscaled_scores:
            queries = queries * self.sizes.head_size**0.5
        keys, values = self.entries(positions, x)
        return self.o_proj(self.attend(queries, keys, values, self.number, *self.sight))

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.sizes.head_size))

    def _rotated(self, positions: Tensor, x: Tensor) -> Tensor:
        angles = positions[..., None, None].float() * self.sizes.frequencies.repeat(2)
        cos, sin = (table * self.sizes.rope_gain for table in (angles.cos(), angles.sin()))
        if self.sizes.style.interleaved_rope:  # queries and keys are reordered alike, so no score changes
            x = x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat([-high, low], -1) * sin


class Layer(nn.Module):
    """A pre-norm decoder layer."""

    def __init__(self, sizes: Sizes, number: int, sight: Sight) -> None:
        super().__init__()
        self.input_layernorm = Norm(sizes.hidden, sizes.epsilon)
        self.self_attn = SelfAttention(sizes, sizes.hidden, number, sight)
        self.post_attention_layernorm = Norm(sizes.hidden, sizes.epsilon)
        self.mlp, self.is_sandwich = Mlp(sizes), sizes.style.sandwich_norms
        if self.is_sandwich:
            self.pre_feedforward_layernorm = Norm(sizes.hidden, sizes.epsilon)
            self.post_feedforward_layernorm = Norm(sizes.hidden, sizes.epsilon)
            self.layer_scalar = nn.Parameter(torch.ones(1))

    def forward(self, positions: Tensor, states: Tensor) -> Tensor:
        return self.after_attention(states, self.self_attn(positions, self.input_layernorm(states)))

    def after_attention(self, states: Tensor, attended: Tensor) -> Tensor:
        if not self.is_sandwich:
            states = states + attended
            return states + self.mlp(self.post_attention_layernorm(states))
        states = states + self.post_attention_layernorm(attended)
        states = states + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(states)))
        return states * self.layer_scalar.float()
