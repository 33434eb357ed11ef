"""Products of queries and keys on their way to a softmax, and what has been done to them so far."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from specc.frontend.incremental.arithmetic import Constant, Operand
from specc.frontend.incremental.cells import (
    PROBE_LENGTH,
    MixesPositions,
    Unsupported,
    cells_at,
    columns_of,
    common_row,
    distinct,
    rows_of,
)
from specc.frontend.incremental.masks import Bias, Mask

_SINK = PROBE_LENGTH  # in place of a key's row
_PER_HEAD = PROBE_LENGTH + 1
_NOT_THERE = "has no lowering at that point of attention"


@dataclass(frozen=True)
class Scores:
    """Each cell has the query's row, and a column that tells its head and its key's row."""

    cells: Tensor
    queries: Tensor  # columns, [heads, size]
    keys: Tensor
    scale: float = 1.0
    softcap: float = 0.0
    masks: tuple[Mask, ...] = ()
    slopes: Tensor | None = None  # [heads, 1]
    relative: Tensor | None = None  # columns, [heads, distances]
    sinks: Operand | None = None  # numbers or columns, [heads, 1]
    is_shifted: bool = False  # by the same amount for all of a query's keys, which only a softmax cancels
    is_causal: bool = False
    is_normalised: bool = False
    # Shared by all that come from one product: the weights that have met values, those, and the result.
    uses: list[tuple["Scores", Tensor, Tensor]] = field(default_factory=list)

    def scaled(self, factor: float) -> "Scores":
        if self.is_normalised or factor <= 0:
            raise Unsupported("rescales attention weights, which has no lowering")
        if self.sinks is not None or self.relative is not None:
            raise Unsupported(_NOT_THERE)
        slopes = None if self.slopes is None else self.slopes * factor
        return replace(self, scale=self.scale * factor, softcap=self.softcap * factor, slopes=slopes)

    def capped(self) -> "Scores":
        has_more = self.masks or self.is_shifted or self.sinks is not None or self.relative is not None
        if self.is_normalised or self.softcap or has_more:
            raise Unsupported(_NOT_THERE)
        return replace(self, softcap=1.0)

    def shifted(self) -> "Scores":
        if self.is_normalised:
            raise Unsupported(_NOT_THERE)
        return replace(self, is_shifted=True)

    def masked(self, mask: Mask, bias: Bias | None) -> "Scores":
        self._require_a_square()
        masked = replace(self, masks=(*self.masks, mask))
        if bias is None:
            return masked
        slopes = self._by_head(bias.slopes, self.cells[..., 0, 0]) + (
            0 if self.slopes is None else self.slopes
        )
        is_shifted = self.is_shifted or bias.shifts
        return replace(masked, slopes=slopes if slopes.any() else None, is_shifted=is_shifted)

    def with_relative(self, table: Tensor) -> "Scores":
        """`table` has cells: `[..., queries, distances]`."""
        self._require_a_square()
        if self.relative is not None or not counts_up(common_row(table)):
            raise Unsupported(_NOT_THERE)
        return replace(self, relative=self._by_head(columns_of(table), self.cells[..., :1], table.shape[-1]))

    def with_sinks(self, sinks: Operand, queries: Tensor) -> "Scores":
        """`sinks` has one for each of `queries`, which are cells of these scores."""
        if self.is_shifted or self.sinks is not None:
            raise Unsupported(_NOT_THERE)
        if isinstance(sinks, Constant):
            return replace(self, sinks=Constant(self._by_head(sinks.value.float(), queries)))
        if (rows_of(sinks) != rows_of(queries)).any():
            raise MixesPositions
        return replace(self, sinks=self._by_head(columns_of(sinks), queries))

    def joined(self, sinks: Operand, axis: int, is_first: bool) -> "Scores":
        """With one more score for each query, before its keys' or after them."""
        if self.is_normalised:
            raise Unsupported(_NOT_THERE)
        queries = self.queries_along(axis)
        parts = [self.cells, queries + _SINK]
        return replace(
            self.with_sinks(sinks, queries), cells=torch.cat(parts[::-1] if is_first else parts, axis)
        )

    def normalised(self, axis: int) -> "Scores":
        if self.is_normalised:
            raise Unsupported(_NOT_THERE)
        self.queries_along(axis)
        return replace(self, is_normalised=True)

    def queries_along(self, axis: int) -> Tensor:
        """The axis must have all the scores of one query. It is cut down to that of the first key."""
        whole = torch.arange(PROBE_LENGTH + (self.sinks is not None))
        cells = self.cells.movedim(axis, -1).sort().values
        if cells.shape[-1] != len(whole) or (cells != query_of(cells[..., :1]) + whole).any():
            raise Unsupported("is not taken over the keys, so the attention is not causal")
        return cells[..., :1].movedim(-1, axis)

    def _require_a_square(self) -> None:
        if self.is_normalised or not counts_up(rows_of(self.cells).mT) or not counts_up(key_rows(self.cells)):
            raise Unsupported(_NOT_THERE)

    def _by_head(self, values: Tensor, cells: Tensor, width: int = 1) -> Tensor:
        """`[heads, width]`, from values that are laid out as those cells of the scores."""
        values, heads = (each.reshape(-1, width) for each in torch.broadcast_tensors(values, heads_of(cells)))
        table = values.new_zeros(len(self.queries), width).index_put((heads[:, 0],), values)
        if (table[heads[:, 0]] != values).any():
            raise Unsupported("treats one head's scores in several ways, which has no lowering")
        return table


def heads_of(cells: Tensor) -> Tensor:
    return columns_of(cells) // _PER_HEAD


def key_rows(cells: Tensor) -> Tensor:
    return columns_of(cells) % _PER_HEAD


def query_of(cells: Tensor) -> Tensor:
    """The cell of the same query and head, and the first key."""
    return cells - key_rows(cells)


def counts_up(rows: Tensor) -> bool:
    return rows.shape[-1] == PROBE_LENGTH and bool((rows == torch.arange(PROBE_LENGTH)).all())


def per_key(vectors: Tensor) -> Tensor:
    """The columns of `[..., keys, size]`, which must be the same for every key, as `[..., 1, size]`."""
    columns = columns_of(vectors)
    if not counts_up(common_row(vectors)) or (columns != columns[..., :1, :]).any():
        raise MixesPositions
    return columns[..., :1, :]


def multiply(queries: Tensor, keys: Tensor) -> Scores:
    """`queries @ keys.mT`."""
    pairs = torch.cat(torch.broadcast_tensors(columns_of(queries), per_key(keys)), -1)
    firsts, heads = distinct(pairs)
    cells = cells_at(
        common_row(queries)[..., None], heads[..., None] * _PER_HEAD + torch.arange(PROBE_LENGTH)
    )
    query_columns, key_columns = pairs.flatten(0, -2)[firsts].chunk(2, 1)
    return Scores(cells, query_columns, key_columns)
