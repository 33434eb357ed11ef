"""The part of an exported graph that does not depend on the tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import (
    Evaluator,
    Exported,
    op_name,
    sources,
)
from specc.frontend.incremental.cells import (
    PROBE_LENGTH,
    MixesPositions,
    Unsupported,
)
from specc.frontend.incremental.positions import data_nodes


class Constants:
    """`short` computes nodes at the probe's length, and `full` at the whole context. `data` is the rest."""

    def __init__(self, exported: Exported, length: int) -> None:
        self._exported, self.data = exported, data_nodes(exported)
        self.short, self.full = Evaluator(exported, PROBE_LENGTH), Evaluator(exported, length)

    def value(self, value: Any) -> Any:
        """An argument that depends on neither the tokens nor the length."""
        if not isinstance(value, Node):
            return value
        if value in self.data:
            raise Unsupported("has no lowering when that operand depends on the tokens")
        short = self.short(value)
        if isinstance(short, Tensor) and self._exported.length_axes(value):
            raise MixesPositions
        if not self._varies(value):
            return short
        full = self.full(value)
        if not (torch.equal(short, full) if isinstance(short, Tensor) else short == full):
            raise Unsupported("reads a value that changes with the length of the sequence")
        return short

    def _varies(self, node: Node) -> bool:
        return (
            node in self._exported.roles
            or op_name(node) == "sym_size"
            or any(map(self._varies, sources(node)))
        )

    def number(self, value: Any) -> float | None:
        """The value, if it is one number at every place and length."""
        if not isinstance(value, Node):
            return float(value)
        if not isinstance(value.meta["val"], Tensor) or not value.meta["val"].ndim:
            return float(self.value(value))
        short = self.short(value)
        is_one = not any(
            stride and size > 1 for stride, size in zip(short.stride(), short.shape, strict=True)
        )
        return float(short.flatten()[0]) if is_one else None
