"""Matrix products: by weights, by chosen experts, within one token, and of queries and keys."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.incremental import attention, experts
from specc.frontend.incremental.cells import Unsupported, rows_of
from specc.frontend.incremental.translation import Translation, by_name, rule
from specc.ir.formulas import operand


@rule("matmul", "mm", "bmm")
def matmul(t: Translation, node: Node) -> Any:
    return _product(t, *node.args[:2])


@rule("linear")
@by_name
def linear(t: Translation, node: Node, input: Node, weight: Node, bias: Node | None) -> Tensor:
    return t.combined("add", t.emit.linear(t.cells(input), t.constants.value(weight)), bias)


@rule("addmm")
@by_name
def addmm(
    t: Translation, node: Node, input: Node, mat1: Node, mat2: Node, beta: float, alpha: float
) -> Tensor:
    if beta != 1 or alpha != 1:
        raise Unsupported("has no lowering with alpha or beta")
    return t.combined("add", _product(t, mat1, mat2), input)


def _product(t: Translation, left: Any, right: Any) -> Any:
    for matrices, vectors in ((left, right), (right, left)):
        if isinstance(chosen := t.values.get(matrices), experts.Chosen):
            return experts.multiply(chosen, t.cells(vectors), matrices is left, t.columns, t.site)
    if all(each in t.data or _has_a_matrix_for_each_position(t, each) for each in (left, right)):
        x, y = t.cells(left), t.cells(right).mT
        if (rows_of(x[..., :, None, :1]) == rows_of(y[..., None, :, :1])).all():  # both are one token's
            terms = t.emit.pointwise(("mul", operand(0), operand(1)), x.mT[..., None], y.mT[..., None, :])
            return t.emit.reduce(terms, "sum", [-3]).squeeze(-3)
        return attention.multiply(x, y)
    is_left = left in t.data
    x, matrix = t.cells(left if is_left else right), t.constants.value(right if is_left else left)
    if matrix.ndim < 2 or x.ndim < 2:
        raise Unsupported("has no lowering for a vector")
    x, matrix = (x, matrix.mT) if is_left else (x.mT, matrix)
    if matrix.ndim == 2:
        product = t.emit.linear(x, matrix)
    else:
        batch = torch.broadcast_shapes(x.shape[:-2], matrix.shape[:-2])
        pairs = (each.expand(*batch, -1, -1).flatten(0, -3) for each in (x, matrix))
        product = torch.stack(list(map(t.emit.linear, *pairs))).unflatten(0, batch)
    return product if is_left else product.mT


def _has_a_matrix_for_each_position(t: Translation, node: Node) -> bool:
    axes = t.exported.length_axes(node)
    return len(axes) == 1 and axes[0] < node.meta["val"].ndim - 2
