"""An op is a plain torch definition, which is its specification, a typing rule, and its traits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from specc.ir.types import Type

TypeRule = Callable[..., Type | tuple[Type, ...]]
Caller = Callable[..., Any]  # takes an op and its arguments
OPS: dict[str, "Op"] = {}


@dataclass(frozen=True)
class RowBound:
    """How many rows an op can make, in sizes that the host knows before a round. It sizes a GPU's grids."""

    sum: Mapping[str, int]  # a weight for each size, such as "rows", "sequences" or "drafts"
    steps: int = -1  # a round of fewer draft steps has no such rows
    is_often_empty: bool = False  # so it pays to skip their launches on the device


@dataclass(frozen=True)
class MatrixArgument:
    """The argument that is a weight matrix, or a list of them. It may be quantized and stored in tiles."""

    place: int
    # The part of it that one row is multiplied by, from the arguments' types. 0 for an embedding table.
    share: Callable[..., float] = lambda *_: 1.0


@dataclass(eq=False)
class Op:
    definition: Callable[..., Any]
    result_type: TypeRule
    # Each row of its result depends only on the same row of its operands.
    row_wise: bool = False
    # Maps a result to the argument that it supersedes, and so overwrites. No later node may read that.
    updates: Mapping[int, int] = field(default_factory=dict)
    matrix: MatrixArgument | None = None
    # For an op that makes a new dynamic dimension, from its arguments.
    row_bound: Callable[..., RowBound] | None = None
    is_composite: bool = False

    def __post_init__(self) -> None:
        self.__name__ = self.definition.__name__

    def __call__(self, *arguments: Any) -> Any:
        return self.definition(*arguments)

    def __repr__(self) -> str:
        return f"specc.{self.__name__}"


def op(result_type: TypeRule, **traits: Any) -> Callable[[Callable[..., Any]], Op]:
    """`traits` are the other fields of `Op`."""

    def register(definition: Callable[..., Any]) -> Op:
        OPS[definition.__name__] = Op(definition, result_type, **traits)
        return OPS[definition.__name__]

    return register


def composite(**traits: Any) -> Callable[[Callable[..., Any]], Op]:
    """An op whose definition only calls others, through a keyword `call` that defaults to `evaluate`.

    Other callers turn the same function into its typing rule and its decomposition, so it needs no kernel.
    """

    def register(definition: Callable[..., Any]) -> Op:
        result_type = partial(definition, call=lambda part, *types: part.result_type(*types))
        return op(result_type, is_composite=True, **traits)(definition)

    return register


def evaluate(part: Op, *arguments: Any) -> Any:
    return part(*arguments)


def same_as_first(first: Type, *_: Any) -> Type:
    return first
