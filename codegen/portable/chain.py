"""Rows, when there is one sequence and shapes are fixed."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Chain:
    """`size` rows from position `first` on, of which only the first `count` are real. Both are `[1]`."""

    first: Tensor
    count: Tensor
    size: int

    @property
    def positions(self) -> Tensor:
        return self.first + torch.arange(self.size)

    def table(self) -> Tensor:
        """With the columns of `tables.Row`."""
        numbers = torch.arange(self.size)
        return torch.stack([numbers * 0, self.positions, self.positions, numbers - 1], 1)

    def read(self, state: Tensor, offset: int = 0) -> Tensor:
        return state.index_select(0, self._places(state, offset))

    def written(self, state: Tensor, values: Tensor, offset: int = 0) -> Tensor:
        is_real = (torch.arange(self.size) < self.count)[:, None]
        kept = torch.where(is_real, values, self.read(state, offset))
        return state.index_put((self._places(state, offset),), kept)

    def _places(self, state: Tensor, offset: int) -> Tensor:
        """Clamped, so that a caller who runs past the context gets wrong tokens and nothing worse."""
        return (self.positions + offset).clamp(0, len(state) - 1)
