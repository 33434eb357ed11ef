"""Ops that treat each row alone. Activations are float32, whatever the weights are stored as."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specc.ir import formulas
from specc.ir.formulas import Formula
from specc.ir.op import Caller, MatrixArgument, composite, evaluate, op, same_as_first
from specc.ir.types import Type
from specc.ir.weights import project


def _per_row(operands: Sequence[Type]) -> Type:
    return next(operand for operand in operands if operand.extent)


@op(lambda formula, operands: _per_row(operands).floats(operands[0].width), row_wise=True)
def pointwise(formula: Formula, operands: Sequence[Tensor]) -> Tensor:
    return formulas.evaluate(formula, operands)


def _linear_type(x: Type, weights: Sequence[Type], epilogue: Formula, extras: Sequence[Type]) -> Type:
    if (widths := {each.width for each in weights}) != {x.width}:
        raise ValueError(f"linear multiplies {x.width} columns by weights of width {sorted(widths)}")
    outputs = {each.capacity for each in weights} | {each.width for each in extras}
    if outputs - {1, weights[0].capacity}:
        raise ValueError(f"linear's epilogue has operands of the widths {sorted(outputs)}")
    return x.floats(weights[0].capacity)


@op(_linear_type, row_wise=True, matrix=MatrixArgument(1))
def linear(x: Tensor, weights: Sequence[Tensor], epilogue: Formula, extras: Sequence[Tensor]) -> Tensor:
    """The epilogue's operands are `x @ w.T` for each weight, then the extras."""
    return formulas.evaluate(epilogue, [*(project(x, each) for each in weights), *extras])


@op(
    lambda table, indices, column: indices.floats(table.width),
    row_wise=True,
    matrix=MatrixArgument(0, lambda *_: 0.0),
)
def lookup(table: Tensor, indices: Tensor, column: int) -> Tensor:
    """Indices are clamped: a drafter may meet tokens and positions that it has no entry for."""
    return torch.embedding(table, indices[:, column].long().clamp(0, len(table) - 1)).float()


@op(same_as_first, row_wise=True)
def norm(
    x: Tensor, group: int, epsilon: float, centred: bool, epilogue: Formula, extras: Sequence[Tensor]
) -> Tensor:
    """RMS norm, or layer norm if `centred`, of each run of `group` columns; then the epilogue."""
    groups = x.unflatten(1, (-1, group))
    if centred:
        groups = groups - groups.mean(-1, keepdim=True)
    normed = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + epsilon)
    return formulas.evaluate(epilogue, [normed.flatten(1), *extras])


@op(same_as_first, row_wise=True)
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates columns (i, i + half) of each head; a head is as wide as `cos`."""
    heads = x.unflatten(1, (-1, cos.shape[1]))
    low, high = heads.chunk(2, -1)
    return (heads * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]).flatten(1)


@op(lambda x, kind, group: x.floats(x.width // group), row_wise=True)
def reduce(x: Tensor, kind: str, group: int) -> Tensor:
    """The "sum", "mean" or "amax" of each run of `group` columns."""
    return getattr(torch, kind)(x.unflatten(1, (-1, group)), -1)


@op(lambda x, start, width: x.floats(width), row_wise=True)
def slice_columns(x: Tensor, start: int, width: int) -> Tensor:
    return x[:, start : start + width]


@op(lambda x, columns: x.floats(columns.width), row_wise=True)
def gather_columns(x: Tensor, columns: Tensor) -> Tensor:
    return x[:, columns[0].long()]


@op(lambda parts: parts[0].floats(sum(part.width for part in parts)), row_wise=True)
def concat(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), 1)


def _gather_type(parts: Sequence[Type], indices: Type, default: Type | None) -> Type:
    return Type(indices.extent, indices.capacity, sum(part.width for part in parts), parts[0].dtype)


@op(_gather_type)
def gather_rows(parts: Sequence[Tensor], indices: Tensor, default: Tensor | None) -> Tensor:
    """The rows that the first column of `indices` names, of all the parts side by side.

    An index of -1 gives the one row of `default`, or row 0 if there is none.
    """
    joined, chosen = torch.cat(list(parts), 1), indices[:, 0].long()
    return joined[chosen.clamp(min=0)] if default is None else torch.cat([joined, default])[chosen]


# The two spellings of `gather_rows` that passes from outside rely on.


@composite()
def take_rows(x: Any, indices: Any, *, call: Caller = evaluate) -> Any:
    return call(gather_rows, [x], indices, None)


@composite()
def take_rows_or(x: Any, indices: Any, default: Any, *, call: Caller = evaluate) -> Any:
    return call(gather_rows, [x], indices, default)
