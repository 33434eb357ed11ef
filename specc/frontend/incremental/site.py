"""Where a captured graph will run: its sizes, its precision and the tables it shares."""

from dataclasses import dataclass

from specc.ir.signature import Signature
from specc.ir.weights import WeightTable


@dataclass(frozen=True)
class Site:
    owner: str  # the prefix of its caches' names
    signature: Signature
    length: int  # positions to tabulate, and at which masks are read
    weights: WeightTable
    dtype: str  # of its matrices and caches
    window: int = 0  # if not 0, the widest window of any layer

    def narrowed(self, window: int) -> int:
        """A layer's window here. 0 is none."""
        return min(filter(None, (self.window, window)), default=0)
