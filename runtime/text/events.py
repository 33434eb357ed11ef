"""What a parser finds in an answer."""

from typing import Any, Literal, NamedTuple


class Call(NamedTuple):
    """The start of a tool call. Its arguments follow, as pieces of JSON text."""

    id: str
    name: str


Event = tuple[Literal["reasoning", "content", "call", "arguments"], Any]  # a `Call`, or else text
