"""A launch that `fusions/launches.py` has made of several."""

from typing import Any

from specc.codegen.triton.fusions.launches import Made
from specc.codegen.triton.source import WRITERS, KernelSource, writes


@writes("merged")
def merged(s: KernelSource, *operands: Any) -> None:
    def resolved(given: Any) -> Any:
        if isinstance(given, Made):
            return operands[given.number]
        return tuple(map(resolved, given)) if isinstance(given, tuple) else given

    for kind, s.continues_row, given in operands[-1]:
        (writer,) = WRITERS[kind]
        writer(s, *resolved(given))
