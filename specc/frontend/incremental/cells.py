"""Follows a tensor's elements through any change of layout, so that no view needs a rule of its own.

A tensor that depends on the tokens is stood in for by its *cells*: an integer tensor of its shape at
a short length, saying which row, and which column of which IR value, each element is. Layout ops
run on the cells themselves, and arithmetic asks for the columns it needs.
"""

import bisect

import torch
from torch import Tensor
from torch.fx import Graph, Node

from specc.ir import ops
from specc.ir.graph import add_weight, call, type_of
from specc.ir.weights import WeightTable

PROBE_LENGTH = 3
LARGEST_INTEGER = 1 << 21  # float32 holds a few more bits, which an inexact division needs
_COLUMN_BITS = 40


class Unsupported(Exception):
    """Why the node being translated cannot be served, as the rest of a sentence about it."""


class MixesPositions(Unsupported):
    def __init__(self) -> None:
        super().__init__("mixes positions outside attention")


def rows_of(cells: Tensor) -> Tensor:
    return cells >> _COLUMN_BITS


def columns_of(cells: Tensor) -> Tensor:
    return cells & ((1 << _COLUMN_BITS) - 1)


def cells_at(rows: Tensor, columns: Tensor) -> Tensor:
    return (rows << _COLUMN_BITS) | columns


def common_row(vectors: Tensor) -> Tensor:
    """The row that each vector along the last axis lies in."""
    rows = rows_of(vectors)
    if (rows != rows[..., :1]).any():
        raise MixesPositions
    return rows[..., 0]


def distinct(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Where each different vector along the last axis first occurs, and which of those each one is."""
    flat = vectors.reshape(-1, vectors.shape[-1])
    odd = torch.randint(2**62, (flat.shape[1],), generator=torch.Generator().manual_seed(0)) * 2 + 1
    hashes, inverse = (flat * odd).sum(1).unique(return_inverse=True)
    firsts = torch.full((len(hashes),), len(flat)).scatter_reduce(0, inverse, torch.arange(len(flat)), "amin")
    firsts, order = firsts.sort()
    return firsts, order.argsort()[inverse].view(vectors.shape[:-1])


class Columns:
    """Numbers the columns of every IR value in one series."""

    def __init__(self, graph: Graph, weights: WeightTable) -> None:
        self.graph, self._weights = graph, weights
        self._nodes: list[Node] = []
        self._starts = [0]
        self._gathered: dict[bytes, Node] = {}

    def register(self, node: Node) -> Tensor:
        self._nodes.append(node)
        self._starts.append(self._starts[-1] + type_of(node).width)
        return torch.arange(*self._starts[-2:])

    def cells(self, node: Node) -> Tensor:
        """`[PROBE_LENGTH, width]`."""
        return cells_at(torch.arange(PROBE_LENGTH)[:, None], self.register(node))

    def constant(self, row: Tensor, dtype: str = "float32") -> Node:
        matrix = row.reshape(1, -1).to(getattr(torch, dtype))
        return add_weight(self.graph, self._weights.add(matrix, dtype=dtype))

    def source(self, column: int) -> tuple[Node, int]:
        """The IR value that has this column, and its place there."""
        owner = bisect.bisect_right(self._starts, column) - 1
        return self._nodes[owner], column - self._starts[owner]

    def value(self, columns: Tensor) -> Node:
        """An IR value of floats that has just these columns."""
        key = columns.numpy().tobytes()
        if key not in self._gathered:
            self._gathered[key] = self._gather(columns.flatten())
        return self._gathered[key]

    def ids(self, columns: Tensor) -> Node:
        """As `value`, of integers."""
        owner, place = self.source(first := int(columns.flatten()[0]))
        whole = torch.arange(type_of(owner).width) + first - place
        if type_of(owner).dtype == "int32" and torch.equal(columns.flatten(), whole):
            return owner
        return call(self.graph, ops.convert, self.value(columns), "int32")

    def _gather(self, columns: Tensor) -> Node:
        local, parts, width = torch.full_like(columns, -1), [], 0
        while (missing := columns[local < 0]).numel():
            owner, place = self.source(int(missing[0]))
            start = int(missing[0]) - place
            stop = start + type_of(owner).width
            local = torch.where((columns >= start) & (columns < stop), columns - start + width, local)
            parts.append(
                call(self.graph, ops.convert, owner, "float32") if type_of(owner).dtype == "int32" else owner
            )
            width += stop - start
        source = parts[0] if len(parts) == 1 else call(self.graph, ops.concat, parts)
        if (local.diff() != 1).any():
            return call(self.graph, ops.gather_columns, source, self.constant(local, "int32"))
        if len(local) == width:
            return source
        return call(self.graph, ops.slice_columns, source, int(local[0]), len(local))
