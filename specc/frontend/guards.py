"""What a trace assumed about the length of its sequence."""

import bisect
import traceback
from collections.abc import Set
from pathlib import Path
from typing import Any

import sympy
from torch._subclasses.fake_tensor import FakeTensorMode


def longest_traced(shape_env: Any, lengths: Set[Any], example: int, upper: Any) -> int | None:
    """The length up to which it holds, if any. `upper` ends the range that torch gives for it.

    That range misses a guard on a function of the length, such as its number of blocks. One that only
    rules out single lengths, as a test for padding does, sets no bound.
    """
    guards = [each.expr for each in shape_env.guards if not isinstance(each.expr, sympy.Ne)]
    guards = [each for each in guards if each.free_symbols <= lengths]

    def is_beyond(length: int) -> bool:
        return bool(length > upper) or not all(each.subs(dict.fromkeys(lengths, length)) for each in guards)

    beyond = next(filter(is_beyond, (1 << power for power in range(example.bit_length(), 32))), None)
    return beyond and bisect.bisect(range(beyond), False, max(beyond // 2, example), key=is_beyond) - 1


def place_that_fixes_a_size(error: Exception) -> str:
    """Export fails only after the model has returned, so the place is in its guards, not its traceback."""
    held = (each for frame, _ in traceback.walk_tb(error.__traceback__) for each in frame.f_locals.values())
    mode: Any = next((each for each in held if isinstance(each, FakeTensorMode)), None)
    for guard in mode.shape_env.guards if mode else ():
        frame = guard.sloc.framework_loc
        is_fixing = isinstance(guard.expr, sympy.Eq) and guard.expr.lhs.is_symbol and guard.expr.rhs.is_number
        if is_fixing and isinstance(frame, traceback.FrameSummary):
            return f" in {frame.name} ({Path(frame.filename).name}, line {frame.lineno})"
    return ""
