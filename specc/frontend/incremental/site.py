"""Where a captured graph will run: its sizes, its precision and the tables it shares."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specc.ir.codes import alike_rows, stored_dtype
from specc.ir.signature import Signature
from specc.ir.weights import Weight, WeightTable


@dataclass(frozen=True)
class Site:
    owner: str  # the prefix of its caches' names
    signature: Signature
    length: int  # positions to tabulate, and at which masks are read
    weights: WeightTable
    dtype: str  # of its matrices and caches
    window: int = 0  # if not 0, the widest window of any layer
    as_stored: bool = False  # whether matrices keep their own formats instead of `dtype`

    def matrix(self, *parts: Tensor) -> Weight:
        return self.weights.add(*parts, dtype=stored_dtype(*parts) if self.as_stored else self.dtype)

    def by_format(self, matrices: Tensor) -> tuple[list[Tensor], Tensor | slice]:
        """`[matrix, output, input]` as one for each matmul, and where in their results each output is."""
        groups = alike_rows(matrices) if self.as_stored else []
        if len(groups) < 2:
            return [matrices], slice(None)
        return [matrices[:, rows] for rows in groups], torch.cat(groups).argsort()

    def narrowed(self, window: int) -> int:
        """A layer's window here. 0 is none."""
        return min(filter(None, (self.window, window)), default=0)
