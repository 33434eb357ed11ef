"""An op is a plain torch definition, which is its specification, and a typing rule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from specc.ir.types import Type

TypeRule = Callable[..., Type | tuple[Type, ...]]
OPS: dict[str, "Op"] = {}


@dataclass(eq=False)
class Op:
    """`updates` maps a result to the argument that it supersedes.

    No node may read a superseded value afterwards, so definitions and kernels overwrite it in place.
    """

    definition: Callable[..., Any]
    result_type: TypeRule
    row_wise: bool
    updates: dict[int, int]

    def __post_init__(self) -> None:
        self.__name__ = self.definition.__name__

    def __call__(self, *arguments: Any) -> Any:
        return self.definition(*arguments)

    def __repr__(self) -> str:
        return f"specc.{self.__name__}"


def op(
    result_type: TypeRule, *, row_wise: bool = False, updates: dict[int, int] | None = None
) -> Callable[[Callable[..., Any]], Op]:
    def register(definition: Callable[..., Any]) -> Op:
        OPS[definition.__name__] = Op(definition, result_type, row_wise, updates or {})
        return OPS[definition.__name__]

    return register


def same_as_first(first: Type, *_: Any) -> Type:
    return first
