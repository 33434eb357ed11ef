"""Ops that choose by a token's own values: embeddings and the parts of a router."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import chooses_matrices, named_arguments, op_name
from specc.frontend.incremental import experts
from specc.frontend.incremental.arithmetic import Constant, Operand
from specc.frontend.incremental.aten.layout import rearranged
from specc.frontend.incremental.cells import MixesPositions, Unsupported, rows_of
from specc.frontend.incremental.translation import Translation, by_name, rule
from specc.ir.formulas import operand


@rule("embedding")
@by_name
def embedding(t: Translation, node: Node, weight: Node, indices: Node, **_: Any) -> Tensor:
    return t.emit.embed(t.constants.value(weight), t.cells(indices))


@rule("index", "index_select")
def index(t: Translation, node: Node) -> Any:
    table: Any = node.args[0]
    ids: Any = node.args[-1]
    if table in t.data:
        return rearranged(t, node)
    if isinstance(ids, list):
        ids = ids[0] if len(ids) == 1 else None
    if ids is None or (op_name(node) == "index_select" and node.args[1] != 0):
        raise Unsupported("has no lowering")
    chosen = experts.Chosen if chooses_matrices(node) else t.emit.embed
    return chosen(t.constants.value(table), t.cells(ids))


@rule("topk")
@by_name
def top_k(t: Translation, node: Node, input: Node, k: int, dim: int, largest: bool, **_: Any) -> list[Tensor]:
    x = t.cells(input).movedim(dim, -1)
    if not largest:
        x = t.emit.pointwise(("neg", operand(0)), x)
    values, ids = t.emit.top_k(x, k)
    values = values if largest else t.emit.pointwise(("neg", operand(0)), values)
    return [values.movedim(-1, dim), ids.movedim(-1, dim)]


@rule("max", "argmax")
@by_name
def largest(t: Translation, node: Node, input: Node, dim: int | None = None, **others: Any) -> Any:
    if dim is None:
        raise Unsupported("has no lowering unless it is taken along one axis")
    found = (each.movedim(-1, dim) for each in t.emit.top_k(t.cells(input).movedim(dim, -1), 1))
    values, ids = (each if others["keepdim"] else each.squeeze(dim) for each in found)
    return ids if op_name(node) == "argmax" else [values, ids]


@rule("gather")
@by_name
def gather(t: Translation, node: Node, input: Node, dim: int, index: Node, **_: Any) -> Tensor:
    ids = t.cells(index).movedim(dim, -1)
    return t.emit.take(_along(t, input, dim, ids), ids).movedim(-1, dim)


@rule("scatter")
def scatter(t: Translation, node: Node) -> Tensor:
    base, dim, index, source, *reduction = named_arguments(node).values()
    if reduction:
        raise Unsupported("has no lowering with a reduction")
    ids = t.cells(index).movedim(dim, -1)
    x = _along(t, base, dim, ids)
    if isinstance(source, Node):
        return t.emit.put(x, ids, _along(t, source, dim, ids, ids.shape[-1])).movedim(-1, dim)
    if experts.ranked_count(ids, t.columns) == ids.shape[-1] == t.shape(base)[dim] == 1:
        # A router with a single group still chooses among its groups.
        return t.filled(rows_of(ids), torch.tensor(source)).movedim(-1, dim)
    return t.emit.put(x, ids, Constant(torch.full(ids.shape[-1:], source))).movedim(-1, dim)


def _along(t: Translation, node: Node, axis: int, ids: Tensor, width: int | None = None) -> Operand:
    """The operand with that axis last."""
    value = t.operand(node)
    x = value if isinstance(value, Tensor) else t.constants.value(node)
    x = x.movedim(axis, -1)[..., :width]
    if axis % x.ndim in t.exported.length_axes(node):
        raise MixesPositions
    if x.shape[:-1] != ids.shape[:-1]:
        raise Unsupported("has no lowering unless its index covers the other axes")
    return x if isinstance(value, Tensor) else Constant(x)
