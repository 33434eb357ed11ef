"""What a parser finds in an answer."""

from typing import Any, Literal, NamedTuple


class CallHead(NamedTuple):
    """The start of a tool call. Its arguments follow, as pieces of JSON text."""

    id: str
    name: str


Event = tuple[Literal["reasoning", "content", "call", "arguments"], Any]  # a `CallHead`, or else text
