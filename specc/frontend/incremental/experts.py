"""Rewrites `bmm(table[ids], x)`, which is how a mixture of experts exports, without making `table[ids]`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specc.frontend.incremental.cells import Columns, Unsupported, cells_at, columns_of, common_row, distinct
from specc.frontend.incremental.site import Site
from specc.ir import ops
from specc.ir.graph import add_weight, arguments, call, is_call, maker_of, type_of
from specc.ir.ops.model.routing import expert_rows


@dataclass(frozen=True)
class Chosen:
    """`matrices[ids]`."""

    matrices: Tensor
    ids: Tensor  # cells, [choices]


def multiply(chosen: Chosen, x: Tensor, is_left: bool, columns: Columns, site: Site) -> Tensor:
    """`chosen @ x` if `is_left`, else `x @ chosen`, where `x` has one vector for each choice."""
    matrices, x = (chosen.matrices, x.mT) if is_left else (chosen.matrices.mT, x)
    if x.shape[1] != 1:
        raise Unsupported("has no lowering unless each chosen matrix meets one vector")
    pairs = torch.cat([chosen.ids[:, None], x[:, 0]], 1)
    firsts, which = distinct(columns_of(pairs))
    id_columns, inputs = columns_of(pairs)[firsts].split([1, x.shape[2]], 1)
    ids = columns.ids(id_columns)
    value = columns.value(inputs[:1] if (inputs == inputs[:1]).all() else inputs)
    parts, places = site.by_format(matrices)
    products = []
    for part in parts:
        table, outputs = add_weight(columns.graph, site.matrix(*_stacked(part))), part.shape[1]
        product = call(columns.graph, ops.routed_linear, value, table, ids, outputs)
        products.append(columns.register(product).view(-1, outputs))
    cells = cells_at(common_row(pairs)[:, None], torch.cat(products, 1)[:, places][which])[:, None]
    return cells.mT if is_left else cells


def ranked_count(cells: Tensor, columns: Columns) -> int | None:
    """If these are ids from one `topk`, how many values each was chosen among."""
    first, last = (columns.source(int(each))[0] for each in columns_of(cells).aminmax())
    if first is not last or type_of(first).dtype != "int32" or not is_call(maker_of(first), ops.top_k):
        return None
    x, _, groups = arguments(maker_of(first))
    return type_of(x).width // groups


def _stacked(matrices: Tensor) -> list[Tensor]:
    """Views, so that no weight is copied."""
    count, outputs, width = matrices.shape
    padding = matrices.new_zeros(expert_rows(outputs) - outputs, width)
    if not len(padding) and matrices.is_contiguous():
        return [matrices.view(count * outputs, width)]
    return [part for matrix in matrices for part in (matrix, padding) if len(part)]
