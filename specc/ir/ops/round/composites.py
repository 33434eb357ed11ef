"""Two ops as one. A back end with no kernel for one splits it again."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from specc.ir.formulas import Formula
from specc.ir.op import op
from specc.ir.ops.model.routing import spread
from specc.ir.ops.model.rowwise import linear
from specc.ir.ops.round.sampling import pick, pick_type


@op(lambda x, weights, *_: (x.floats(weights[0].capacity), x.integers(1)))
def head_and_pick(
    x: Tensor, weights: Sequence[Tensor], epilogue: Formula, extras: Sequence[Tensor], *tables: Any
) -> tuple[Tensor, Tensor]:
    """The target's logits and picks. A kernel need not store the logits of a row that has no options."""
    logits = linear(x, weights, epilogue, extras)
    return logits, pick(logits, *tables)[0]


@op(pick_type)
def pick_among(logits: Tensor, ids: Tensor, vocabulary: int, *tables: Any) -> tuple[Tensor, Tensor]:
    """A drafter's pick, from the logits of a few tokens. Their `ids` are one row, in rising order."""
    return pick(spread(logits, ids, vocabulary), *tables)
