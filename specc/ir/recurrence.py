"""The one description of a linear recurrence, its step, and the sizes of recurrent state."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from specc.ir.descriptions import Description

VECTOR = 16  # floats; state is padded so that kernels store whole vectors


def padded(width: int) -> int:
    return -(-width // VECTOR) * VECTOR


def log_offsets(widths: Iterable[int]) -> list[int]:
    """Where each of a row's inputs starts in its entry of a log, and then the entry's width."""
    return list(accumulate(map(padded, widths), initial=0))


@dataclass(frozen=True)
class Recurrence(Description):
    """Each head keeps a `key_width` by `value_width` matrix. Consecutive heads share a query and a key."""

    heads: int
    key_heads: int
    key_width: int
    value_width: int

    @property
    def state_width(self) -> int:
        return self.heads * self.key_width * padded(self.value_width)


def advanced(
    state: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    rate: Tensor | None = None,
    exponents: Tensor | None = None,
) -> Tensor:
    """`state[heads, key, value]` after one more token. `decay` is by head, or by key channel.

    With a `rate` this is the gated delta rule, which writes only what the state fails to predict. Without
    one it is Mamba-2's. With `exponents`, shaped as the state, it is Mamba's: `decay` is then a time step for
    each value column, and an element decays by `exp(exponent * step)`.
    """
    if exponents is None:
        state = state * decay.view(len(state), -1, 1)
    else:
        state = state * (exponents * decay.view(len(state), 1, -1)).exp()
    if rate is not None:
        value = rate[:, None] * (value - recalled(state, key))
    return torch.addcmul(state, _for_each_head(key, state)[:, :, None], value[:, None])


def recalled(state: Tensor, query: Tensor) -> Tensor:
    return (_for_each_head(query, state)[:, None] @ state)[:, 0]


def _for_each_head(shared: Tensor, state: Tensor) -> Tensor:
    return shared.repeat_interleave(len(state) // len(shared), 0)
