"""Two ops as one, for a back end that has a faster kernel for the pair."""

from typing import Any

from specc.ir.op import Caller, composite, evaluate
from specc.ir.ops.model.routing import spread
from specc.ir.ops.model.rowwise import linear
from specc.ir.ops.round.sampling import pick


@composite(matrix=linear.matrix)
def head_and_pick(
    x: Any, weights: Any, epilogue: Any, extras: Any, *tables: Any, call: Caller = evaluate
) -> Any:
    """The target's logits and picks. A kernel need store only the logits that options or the table read."""
    logits = call(linear, x, weights, epilogue, extras)
    return logits, call(pick, logits, *tables)[0]


@composite()
def pick_among(logits: Any, ids: Any, vocabulary: int, *tables: Any, call: Caller = evaluate) -> Any:
    """A drafter's pick, from the logits of a few tokens. Their `ids` are one row, in rising order."""
    return call(pick, call(spread, logits, ids, vocabulary), *tables)
