"""Norms, softmax and other reductions within one token."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import op_name
from specc.frontend.incremental.cells import Unsupported
from specc.frontend.incremental.translation import Translation, by_name, rule
from specc.ir.formulas import operand


@rule("layer_norm", "rms_norm")
@by_name
def norm(
    t: Translation,
    node: Node,
    input: Node,
    normalized_shape: list[int],
    weight: Any,
    eps: Any,
    bias: Any = None,
    **_: Any,
) -> Tensor:
    x = t.cells(input)
    eps = torch.finfo(input.meta["val"].dtype).eps if eps is None else eps
    normed = t.emit.norm(x.flatten(-len(normalized_shape)), eps, op_name(node) == "layer_norm")
    return t.combined("add", t.combined("mul", normed.view(x.shape), weight), bias)


@rule("mean", "sum", "amax", "var")
@by_name
def reduce(
    t: Translation, node: Node, input: Node, dim: Any = None, correction: Any = None, **_: Any
) -> Tensor:
    x, name = t.cells(input), op_name(node)
    axes = dim or range(x.ndim)
    if name == "var":
        reduced = t.emit.variance(x, axes, 1 if correction is None else correction)
    else:
        reduced = t.emit.reduce(x, name, axes)
    return reduced.reshape(t.shape(node))


@rule("linalg_vector_norm")
@by_name
def vector_norm(t: Translation, node: Node, input: Node, ord: float, dim: Any, **_: Any) -> Tensor:
    if ord != 2:
        raise Unsupported("has no lowering, except for the Euclidean norm")
    squares = t.emit.pointwise(("mul", operand(0), operand(0)), t.cells(input))
    total = t.emit.reduce(squares, "sum", dim or range(squares.ndim))
    return t.emit.pointwise(("sqrt", operand(0)), total).reshape(t.shape(node))


@rule("softmax", "_softmax", "log_softmax", "_log_softmax")
@by_name
def softmax(t: Translation, node: Node, input: Node, dim: int, **_: Any) -> Tensor:
    return t.emit.softmax(t.cells(input), dim, logarithm="log" in op_name(node))
