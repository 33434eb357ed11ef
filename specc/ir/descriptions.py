"""Frozen records that an op takes in place of a row of flags."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Description:
    """Its fields are numbers, strings and other descriptions, so it can be hashed and stored."""

    def to_json(self) -> dict[str, Any]:
        fields = {name: x.to_json() if isinstance(x, Description) else x for name, x in vars(self).items()}
        return {type(self).__name__: fields}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Description":
        """A field that was added since it was stored takes its default."""
        ((kind, fields),) = stored.items()
        make = {each.__name__: each for each in Description.__subclasses__()}[kind]
        return make(
            **{name: Description.from_json(x) if isinstance(x, dict) else x for name, x in fields.items()}
        )
