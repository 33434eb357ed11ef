"""`attend` for training: many anchors of one text in a single pass.

The rows drafted from an anchor see the text before it, and one another, but no other anchor's rows.
Reference: ops.attention, on a cache that ends at the anchor.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.drafters import layers


class Lookback:
    def __init__(self, anchors: Tensor, length: int) -> None:
        """`anchors` is `[B, A]`, in texts of `length` positions."""
        self._anchors, self._text = anchors, torch.arange(length, device=anchors.device)
        self._entries: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._rows: list[
            tuple[Tensor, Tensor]
        ] = []  # of each pass: its positions, and their anchors' numbers
        self._masks: dict[layers.Sight, Tensor] = {}

    @contextmanager
    def serving(self, drafter: nn.Module) -> Iterator[None]:
        attentions = [each for each in drafter.modules() if isinstance(each, layers.SelfAttention)]
        try:
            for attention in attentions:
                attention.attend = self._attend
            yield
        finally:
            for attention in attentions:
                attention.attend = layers.attend

    def remember(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._entries[layer].append((keys, values))

    def next_rows(self, first: int, count: int) -> Tensor:
        """The positions of the next pass: `count` rows for each anchor, from `first` positions after it.

        Until this is called, a pass is over the text itself.
        """
        device = self._anchors.device
        positions = (self._anchors[..., None] + torch.arange(first, first + count, device=device)).flatten(1)
        self._rows.append((positions, torch.arange(positions.shape[1], device=device) // count))
        self._masks.clear()
        return positions

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, *options: object) -> Tensor:
        sight, dtype = layers.Sight._make(options), value.dtype
        self.remember(layer, key, value)
        if sight not in self._masks:
            visible = self._visible(sight)
            self._masks[sight] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        keys, values = (
            torch.cat(parts, 1).to(dtype).repeat_interleave(query.shape[2] // key.shape[2], 2).transpose(1, 2)
            for parts in zip(*self._entries[layer], strict=True)
        )
        mixed = functional.scaled_dot_product_attention(
            query.to(dtype).transpose(1, 2), keys, values, self._masks[sight]
        )
        return mixed.transpose(1, 2).flatten(2)

    def _visible(self, sight: layers.Sight) -> Tensor:
        window = sight.window or 1 << 30
        if not self._rows:
            behind = self._text[:, None] - self._text
            return (behind >= 0) & (behind < window)
        positions, owners = self._rows[-1]
        anchors, positions = self._anchors[:, owners, None], positions[..., None]
        oldest = anchors - window if sight.anchored else positions - window + 1
        parts = [(self._text >= oldest) & (self._text < anchors)]
        for others, their_owners in self._rows:
            newest = positions if sight.causal else positions + (1 << 30 if sight.anchored else window - 1)
            parts.append(
                (owners[:, None] == their_owners) & (others[:, None] >= oldest) & (others[:, None] <= newest)
            )
        return torch.cat(parts, -1)[:, None]
