"""Ops that choose columns or matrices by a row's own values."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from specc.ir.op import MatrixArgument, op
from specc.ir.types import Type
from specc.ir.weights import project

EXPERT_ALIGNMENT = 32  # each expert's rows are padded to a multiple of this


def expert_rows(outputs: int) -> int:
    return -(-outputs // EXPERT_ALIGNMENT) * EXPERT_ALIGNMENT


@op(lambda x, count, groups=1: (x.floats(groups * count), x.integers(groups * count)))
def top_k(x: Tensor, count: int, groups: int = 1) -> tuple[Tensor, Tensor]:
    """The largest values of each of a row's equal groups, best first, and their columns in the group.

    Ties go to the lower column.
    """
    values, columns = x.unflatten(1, (groups, x.shape[1] // groups)).sort(descending=True, stable=True)
    return values[..., :count].flatten(1), columns[..., :count].flatten(1).int()


@op(lambda x, ids: ids.floats(ids.width), row_wise=True)
def take_columns(x: Tensor, ids: Tensor) -> Tensor:
    """The columns that each row's ids name. Ids are clamped."""
    return x.expand(len(ids), -1).gather(1, ids.long().clamp(0, x.shape[1] - 1))


@op(lambda x, ids, values: ids.floats(x.width), row_wise=True)
def put_columns(x: Tensor, ids: Tensor, values: Tensor) -> Tensor:
    """`x` with each value in the column that its id names. Of equal ids, the last counts."""
    for place in range(ids.shape[1]):
        x = torch.where(ids[:, place, None] == torch.arange(x.shape[1]), values[:, place, None], x)
    return x


@op(lambda x, dtype: replace(x, dtype=dtype), row_wise=True)
def convert(x: Tensor, dtype: str) -> Tensor:
    """Ids as "float32", for arithmetic on them, or whole numbers as "int32"."""
    return x.to(getattr(torch, dtype))


def _chosen_share(x: Type, experts: Type, ids: Type, outputs: int) -> float:
    return ids.width * expert_rows(outputs) / experts.capacity


@op(
    lambda x, experts, ids, outputs: x.floats(ids.width * outputs),
    row_wise=True,
    matrix=MatrixArgument(1, _chosen_share),
)
def routed_linear(x: Tensor, experts: Tensor, ids: Tensor, outputs: int) -> Tensor:
    """A product for each of a row's ids, side by side. `x` holds one input for them all, or one for each."""
    rows = expert_rows(outputs)
    inputs = x.unflatten(1, (-1, experts.shape[1])).expand(*ids.shape, -1)
    products, ids = torch.empty(*ids.shape, outputs), ids.clamp(0, len(experts) // rows - 1)
    for expert in ids.unique().tolist():
        products[ids == expert] = project(inputs[ids == expert], experts.narrow(0, expert * rows, outputs))
    return products.flatten(1)


@op(lambda values, columns, width: values.floats(width), row_wise=True)
def spread(values: Tensor, columns: Tensor, width: int) -> Tensor:
    """Logits with each value in its own column, and -inf in the rest. Columns out of range are dropped."""
    places = columns.long().where((columns >= 0) & (columns < width), width).expand(values.shape)
    return torch.full((len(values), width + 1), -math.inf).scatter(1, places, values)[:, :width]
