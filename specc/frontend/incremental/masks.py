"""Works out what an attention mask means at the full context length.

A whole mask would take gigabytes there, so only some of its rows are computed.
"""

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

HIDDEN_BELOW = -1e3  # added to a score, this leaves nothing after the softmax
_SAMPLED_ROWS = 48
_RESHAPES = ("unsqueeze", "squeeze", "view", "_unsafe_view", "alias", "clone", "slice", "select")


@dataclass(frozen=True)
class Mask:
    node: Node
    meaning: Literal["shows", "hides", "adds"]


class MaskReader:
    def __init__(self, exported: Exported, full: Evaluator) -> None:
        self._exported, self._full = exported, full
        length = full.length
        sampled = random.Random(0).sample(range(length), min(length, _SAMPLED_ROWS))
        self._queries = torch.tensor(sorted({0, 1, length - 2, length - 1, *sampled}))
        self._distances = self._queries[:, None] - torch.arange(length)
        self._rows: dict[Node, Any] = {}
        self._windows: dict[object, int] = {}

    def window(self, masks: Sequence[Mask], is_causal: bool) -> int:
        """How many positions a query sees, its own included; 0 for all that are not later."""
        key = (tuple(masks), is_causal)
        if key not in self._windows:
            self._windows[key] = self._read_window(masks, is_causal)
        return self._windows[key]

    def _read_window(self, masks: Sequence[Mask], is_causal: bool) -> int:
        earlier = self._distances >= 0
        seen = earlier if is_causal else torch.ones_like(earlier)
        for mask in masks:
            seen = seen & self._visible(mask)
        if (seen & ~earlier).any():
            raise Unsupported("is not causal: it lets a position see later ones")
        window = int(seen.reshape(-1, *earlier.shape)[0, -1].sum())
        if not window or (seen != (earlier & (self._distances < window))).any():
            raise Unsupported("has a mask that is neither causal nor a sliding window")
        return 0 if window == self._full.length else window

    def _visible(self, mask: Mask) -> Tensor:
        values = self._sampled(mask.node)
        if mask.meaning != "adds":
            return values.bool() == (mask.meaning == "shows")
        if ((values != 0) & (values > HIDDEN_BELOW)).any():
            raise Unsupported("adds a bias to its scores, such as ALiBi, which has no lowering")
        return values == 0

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
