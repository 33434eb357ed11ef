"""The ATen calls that a function made, as plain data. It holds no value of any tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

Size = Any  # a number, "length", or the name of a sympy function followed by its arguments
Argument = Any  # a pair of a kind, such as "tensor" or "float", and a value
INPUT, CONSTANT = "input", "constant"  # in place of an op


class TensorSpec(NamedTuple):
    dtype: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]


class AtenCall(NamedTuple):
    """An op with all but the values of its tensors, so that layers which repeat make equal calls."""

    op: str
    args: tuple[Argument, ...]
    kwargs: tuple[tuple[str, Argument], ...]
    results: tuple[TensorSpec, ...] = ()
    returns_list: bool = False


class TapeStep(NamedTuple):
    """Values are numbered in the order in which steps make them."""

    call: AtenCall
    operands: tuple[int, ...]
    name: str  # of the input or the constant, or else of the module that made the call


class Tape(NamedTuple):
    steps: Sequence[TapeStep]
    results: tuple[int, ...]


class Inferred(NamedTuple):
    call: AtenCall  # with its results
    bases: tuple[int | None, ...]  # for each result, the operand whose memory it shares
    returned: int | None  # the operand that is itself the result, as for a cast that changes nothing
