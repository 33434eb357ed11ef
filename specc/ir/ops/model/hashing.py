"""Exact arithmetic on a row's ids, in 64 bits, as n-gram embeddings do to find their entries."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specc.ir.op import op

# ("id", column), ("number", value), or one of the functions and the numbers of earlier steps.
Step = Any
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
FUNCTIONS = (
    *("add", "sub", "mul", "remainder", "maximum", "minimum", "where"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", *COMPARISONS),
)


def computed(function: str, *operands: Tensor) -> Tensor:
    """Truth values are 0 and 1."""
    if function == "where":
        return torch.where(operands[0] != 0, operands[1], operands[2])
    return getattr(torch, function)(*operands).long()


@op(lambda ids, steps, results: ids.integers(len(results)), row_wise=True)
def hash_ids(ids: Tensor, steps: Sequence[Step], results: Sequence[int]) -> Tensor:
    """Takes the steps in order, and gives those whose numbers are in `results`."""
    values: list[Tensor] = []
    for function, *arguments in steps:
        if function == "id":
            values.append(ids[:, arguments[0]].long())
        elif function == "number":
            values.append(torch.full((len(ids),), arguments[0]))
        else:
            values.append(computed(function, *(values[each] for each in arguments)))
    return torch.stack([values[each] for each in results], 1).int()
