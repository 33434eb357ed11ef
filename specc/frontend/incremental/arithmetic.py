"""Emits row-wise IR ops for arithmetic on cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import repeat

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.incremental.cells import (
    LARGEST_INTEGER,
    Columns,
    Unsupported,
    cells_at,
    columns_of,
    common_row,
    distinct,
)
from specc.frontend.incremental.site import Site
from specc.ir import formulas, lazy, ops
from specc.ir.formulas import Formula, operand
from specc.ir.graph import add_weight, call, is_call, maker_of, type_of

_FEW_TERMS = 16


@dataclass(frozen=True)
class Constant:
    """An operand that is the same for every row."""

    value: Tensor


Operand = Tensor | Constant


class Arithmetic:
    def __init__(self, columns: Columns, site: Site) -> None:
        self._columns, self._graph, self._site = columns, columns.graph, site
        self._earlier: dict[int, Node] = {}

    def pointwise(self, formula: Formula, *operands: Operand) -> Tensor:
        stacked = torch.stack(torch.broadcast_tensors(*map(_numbered, operands)), -1)
        rows = common_row(stacked[..., [isinstance(each, Tensor) for each in operands]])
        firsts, which = distinct(columns_of(stacked))
        nodes: list[Node] = []
        renamed: list[Formula] = []
        for each, columns in zip(operands, columns_of(stacked).flatten(0, -2)[firsts].T, strict=True):
            if (node := self._value(each, columns)) not in nodes:
                nodes.append(node)
            renamed.append(operand(nodes.index(node)))
        result = call(self._graph, ops.pointwise, formulas.substitute(formula, renamed), nodes)
        return cells_at(rows, self._columns.register(result)[which])

    def linear(self, x: Tensor, matrix: Tensor) -> Tensor:
        """`x @ matrix.T`."""
        rows, vectors, which = _vectors(x)
        parts, places = self._site.by_format(matrix[None])
        products = []
        for weight in [self._matrix(part[0]) for part in parts]:
            nodes = [
                call(self._graph, ops.linear, self._columns.value(each), [weight], operand(0), [])
                for each in vectors
            ]
            products.append(torch.stack([self._columns.register(each) for each in nodes]))
        return cells_at(rows, torch.cat(products, 1)[:, places][which])

    def embed(self, table: Tensor, ids: Tensor) -> Tensor:
        """`table[ids]`."""
        if not table.is_floating_point() and table.abs().max() > LARGEST_INTEGER:
            raise Unsupported("looks up integers that are too large to compute in floats")
        if table.ndim == 1:
            return self.take(Constant(table), ids.unsqueeze(-1)).squeeze(-1)
        rows, vectors, which = _vectors(ids[..., None])
        sources = [self._columns.source(int(each)) for each in vectors]
        if any(type_of(node).dtype != "int32" for node, _ in sources):
            sources = list(zip(repeat(self._columns.ids(vectors)), range(len(vectors))))
        # What a router chooses, such as an expert's bias, is small, and is not worth rounding.
        has_codes = self._site.as_stored and lazy.sources(table)
        if has_codes or (table.is_floating_point() and not is_call(maker_of(sources[0][0]), ops.top_k)):
            matrix = self._matrix(table.flatten(1))
        else:
            matrix = add_weight(self._graph, self._site.weights.add(table.flatten(1)))
        found = [self._columns.register(call(self._graph, ops.lookup, matrix, *each)) for each in sources]
        return cells_at(rows, torch.stack(found)[which]).view(*ids.shape, *table.shape[1:])

    def top_k(self, x: Tensor, count: int) -> list[Tensor]:
        """Over the last axis: the values, and their places."""
        rows, vectors, which = _vectors(x)
        results = call(self._graph, ops.top_k, self._columns.value(vectors), count, len(vectors))
        return [cells_at(rows, self._columns.register(each).view(-1, count)[which]) for each in results]

    def take(self, x: Operand, ids: Tensor) -> Tensor:
        """`x.gather(-1, ids)`, where the other axes broadcast."""
        if isinstance(x, Constant) and x.value.ndim == 1:  # one table for all of a row's ids
            rows, vectors, which = _vectors(ids)
            taken = call(
                self._graph, ops.take_columns, self._columns.constant(x.value), self._columns.ids(vectors)
            )
            return cells_at(rows, self._columns.register(taken).view_as(vectors)[which])
        rows, (source, places), which = self._by_ids(x, ids)
        taken = call(self._graph, ops.take_columns, source, places)
        return cells_at(rows, self._columns.register(taken).view(-1, ids.shape[-1])[which])

    def put(self, x: Operand, ids: Tensor, values: Operand) -> Tensor:
        """`x.scatter(-1, ids, values)`, where the other axes broadcast."""
        rows, operands, which = self._by_ids(x, ids, values)
        result = call(self._graph, ops.put_columns, *operands)
        return cells_at(rows, self._columns.register(result).view(-1, _numbered(x).shape[-1])[which])

    def _by_ids(self, x: Operand, ids: Tensor, *others: Operand) -> tuple[Tensor, list[Node], Tensor]:
        """As `_vectors`, with an IR value for each operand. Ids are moved on to their own vector of `x`."""
        operands = (x, ids, *others)
        parts = [_numbered(each).expand(*ids.shape[:-1], -1) for each in operands]
        given = [part for part, each in zip(parts, operands, strict=True) if isinstance(each, Tensor)]
        rows, joined = common_row(torch.cat(given, -1))[..., None], columns_of(torch.cat(parts, -1))
        firsts, which = distinct(joined)
        vectors = list(joined.reshape(-1, joined.shape[-1])[firsts].split([p.shape[-1] for p in parts], 1))
        if len(firsts) > 1:
            starts = Constant(torch.arange(len(firsts))[:, None] * parts[0].shape[-1])
            vectors[1] = self.pointwise(("add", operand(0), operand(1)), vectors[1], starts)
        nodes = [
            self._columns.ids(columns) if place == 1 else self._value(each, columns)
            for place, (each, columns) in enumerate(zip(operands, vectors, strict=True))
        ]
        return rows, nodes, which

    def earlier(self, x: Tensor, back: int) -> Tensor:
        """The last axis of the row `back` positions before, among the rows of this call; else zeros."""
        rows, vectors, which = _vectors(x)
        if back not in self._earlier:
            table = self._site.signature.input(self._graph, "rows")
            self._earlier[back] = call(self._graph, ops.find_rows, table, table, -back)
        zeros = self._columns.constant(torch.zeros(vectors.numel()))
        taken = call(self._graph, ops.take_rows_or, self._columns.value(vectors), self._earlier[back], zeros)
        return cells_at(rows, self._columns.register(taken).view_as(vectors)[which])

    def norm(self, x: Tensor, epsilon: float, centred: bool) -> Tensor:
        """Over the last axis."""
        rows, vectors, which = _vectors(x)
        value = self._columns.value(vectors)
        normed = call(self._graph, ops.norm, value, x.shape[-1], epsilon, centred, operand(0), [])
        return cells_at(rows, self._columns.register(normed).view_as(vectors)[which])

    def reduce(self, x: Tensor, kind: str, axes: Sequence[int]) -> Tensor:
        """The reduced axes stay, with size 1."""
        axes = sorted(axis % x.ndim for axis in axes)
        if kind == "sum" and len(axes) == 1 and axes[0] < x.ndim - 1 and 1 < x.shape[axes[0]] <= _FEW_TERMS:
            terms = x.split(1, axes[0])  # adding whole vectors needs no transposition
            return self.pointwise(reduce(lambda a, b: ("add", a, b), map(operand, range(len(terms)))), *terms)
        rows, vectors, which = _vectors(x.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes)))
        reduced = call(self._graph, ops.reduce, self._columns.value(vectors), kind, vectors.shape[1])
        cells = cells_at(rows[..., 0], self._columns.register(reduced)[which])
        return cells.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])

    def variance(self, x: Tensor, axes: Sequence[int], correction: float) -> Tensor:
        centred = self.pointwise(("sub", operand(0), operand(1)), x, self.reduce(x, "mean", axes))
        mean = self.reduce(self.pointwise(("mul", operand(0), operand(0)), centred), "mean", axes)
        count = x.numel() / mean.numel()
        return self.pointwise(("mul", operand(0), count / (count - correction)), mean) if correction else mean

    def softmax(self, x: Tensor, axis: int, logarithm: bool) -> Tensor:
        shifted = self.pointwise(("sub", operand(0), operand(1)), x, self.reduce(x, "amax", [axis]))
        powers = self.pointwise(("exp", operand(0)), shifted)
        total = self.reduce(powers, "sum", [axis])
        if logarithm:
            return self.pointwise(("sub", operand(0), ("log", operand(1))), shifted, total)
        return self.pointwise(("div", operand(0), operand(1)), powers, total)

    def _value(self, x: Operand, columns: Tensor) -> Node:
        if isinstance(x, Constant):
            return self._columns.constant(x.value.flatten()[columns])
        return self._columns.value(columns)

    def _matrix(self, matrix: Tensor) -> Node:
        return add_weight(self._graph, self._site.matrix(matrix))


def _numbered(x: Operand) -> Tensor:
    """A constant's elements are numbered, as if they were the columns of a value."""
    return torch.arange(x.value.numel()).view(x.value.shape) if isinstance(x, Constant) else x


def _vectors(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For the vectors along the last axis: their rows, the distinct lists of columns, and which each has."""
    firsts, which = distinct(columns_of(x))
    return common_row(x)[..., None], columns_of(x).reshape(-1, x.shape[-1])[firsts], which
