"""Works out what an attention mask means at the full context length.

A whole mask would take gigabytes there, so only some of its rows are computed.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import Evaluator, Exported, apply, op_name
from specc.frontend.incremental.cells import Unsupported
from specc.frontend.incremental.positions import is_square
from specc.ir.attention import Reach

HIDDEN_BELOW = -1e3  # added to a score, this leaves nothing after the softmax
_SAMPLED_ROWS = 48
_RESHAPES = ("unsqueeze", "squeeze", "view", "_unsafe_view", "alias", "clone", "slice", "select")


@dataclass(frozen=True)
class Mask:
    node: Node
    meaning: Literal["shows", "hides", "adds", "multiplies"]
    factor: float = 1.0  # on what it adds


@dataclass(frozen=True)
class Bias:
    """What a mask adds to the scores that it leaves visible."""

    slopes: Tensor  # how fast they fall with the key's distance, for each of the mask's leading indices
    shifts: bool  # whether a query's score for its own key changes


class MaskReader:
    def __init__(self, exported: Exported, full: Evaluator) -> None:
        self._exported, self._full = exported, full
        length = full.length
        sampled = random.Random(0).sample(range(length), min(length, _SAMPLED_ROWS))
        self._queries = torch.tensor(sorted({0, 1, length - 2, length - 1, *sampled}))
        self._distances = self._queries[:, None] - torch.arange(length)
        self._rows: dict[Node, Any] = {}
        self._reaches: dict[object, Reach] = {}
        self._effects: dict[Mask, tuple[Tensor, Bias | None]] = {}

    def reach(self, masks: Sequence[Mask], is_causal: bool) -> Reach:
        key = (tuple(masks), is_causal)
        if key not in self._reaches:
            self._reaches[key] = self._read_reach(masks, is_causal)
        return self._reaches[key]

    def bias(self, mask: Mask) -> Bias | None:
        return self._effect(mask)[1]

    def by_distance(self, node: Node) -> Tensor:
        """Its value at each distance from a query back to a key, on which alone it must depend."""
        values = torch.broadcast_tensors(self._sampled(node), self._distances)[0]
        found = values.reshape(-1, *self._distances.shape)[0, -1].flip(0)
        if ((values != found[self._distances.clamp(min=0)]) & (self._distances >= 0)).any():
            raise Unsupported("reads a value that depends on more than the distance between two positions")
        return found

    def _read_reach(self, masks: Sequence[Mask], is_causal: bool) -> Reach:
        earlier = self._distances >= 0
        seen = earlier if is_causal else torch.ones_like(earlier)
        for mask in masks:
            seen = seen & self._effect(mask)[0]
        if any((seen & (self._sampled(x.node) != 1)).any() for x in masks if x.meaning == "multiplies"):
            raise Unsupported("weighs its scores by their positions, as linear attention does")
        if (seen & ~earlier).any():
            raise Unsupported("is not causal: it lets a position see later ones")
        counts = seen.reshape(-1, *earlier.shape)[0].sum(1)
        window, chunk = int(counts.max()), math.gcd(*(self._queries + 1 - counts).tolist())
        if window and (seen == (earlier & (self._distances < window))).all():
            return Reach(0 if window == self._full.length else window)
        if chunk and (seen == (earlier & (self._distances <= self._queries[:, None] % chunk))).all():
            return Reach(chunk=chunk)
        raise Unsupported("has a mask that is neither causal nor a sliding window, nor in chunks")

    def _effect(self, mask: Mask) -> tuple[Tensor, Bias | None]:
        """Which scores it leaves visible, and what it adds to them."""
        if mask not in self._effects:
            values = self._sampled(mask.node)
            if mask.meaning == "multiplies":  # it must be 1 wherever the other masks leave a score visible
                self._effects[mask] = torch.tensor(True), None
            elif mask.meaning != "adds":
                self._effects[mask] = values.bool() == (mask.meaning == "shows"), None
            elif ((values == 0) | (values * mask.factor <= HIDDEN_BELOW)).all():
                self._effects[mask] = values == 0, None
            else:
                self._effects[mask] = self._linear_bias(values * mask.factor)
        return self._effects[mask]

    def _linear_bias(self, values: Tensor) -> tuple[Tensor, Bias]:
        """ALiBi. At a great distance it is as low as a mask, so a mask is what lies far below its line."""
        values, distances = torch.broadcast_tensors(values, self._distances)[0], self._distances.clamp(min=0)
        own = values[..., torch.arange(len(self._queries)), self._queries]
        visible, slopes = [], []
        for head, level in zip(
            values.reshape(-1, *distances.shape), own.flatten().split(len(distances)), strict=True
        ):
            rises = head.double() - level[:, None]
            rough = -rises[1, 0] if rises[1, 0] > HIDDEN_BELOW else 0.0
            visible.append(~(torch.maximum(rises, rises + rough * distances) <= HIDDEN_BELOW))
            counted = visible[-1] & (self._distances >= 0)
            x, y = distances[counted].double(), rises[counted]
            slopes.append(-(x @ y) / (x @ x).clamp(min=1))
            if not ((y + slopes[-1] * x).abs() <= 1e-4 + 1e-6 * head[counted].abs().max()).all():
                raise Unsupported(
                    "adds a bias to its scores that, unlike ALiBi, is not linear in the distance"
                )
        bias = Bias(torch.stack(slopes).float().view(values.shape[:-2]), bool(own.any()))
        return torch.stack(visible).view(values.shape), bias

    def _sampled(self, node: Node) -> Any:
        """The node's value with its query axis, the last but one, cut down to the sampled rows."""
        if node not in self._rows:
            value = self._from_sampled_rows(node) if is_square(self._exported, node) else None
            if value is None:
                value = self._full(node)
                if isinstance(value, Tensor) and value.shape[-2:-1] == (self._full.length,):
                    value = value[..., self._queries, :]
            self._rows[node] = value
        return self._rows[node]

    def _from_sampled_rows(self, node: Node) -> Tensor | None:
        name, target = op_name(node), node.target
        source: Any = node.args[0]
        *batch, _, keys = shape = self._exported.shape_at(node, self._full.length)
        sampled_shape = (*batch, len(self._queries), keys)
        if name == "expand":
            return self._sampled(source).expand(sampled_shape)
        if name in ("tril", "triu"):
            offset: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("diagonal", 0)
            offset = self._full(offset) if isinstance(offset, Node) else offset
            kept = self._distances >= -offset if name == "tril" else self._distances <= -offset
            return self._sampled(source).masked_fill(~kept, 0)
        if name in _RESHAPES and is_square(self._exported, source):
            before = self._exported.shape_at(source, self._full.length)
            if (
                before[-2:] == shape[-2:]
                and self._sampled(source).numel() == torch.Size(sampled_shape).numel()
            ):
                return self._sampled(source).reshape(sampled_shape)
        if name in ("_to_copy", "masked_fill") or torch.Tag.pointwise in getattr(target, "tags", ()):
            return apply(node, self._sampled)
        return None
