"""What the harnesses share."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from specc.runtime.errors import SpeccError

_T = TypeVar("_T")
Case = dict[str, Any]
UNDAMAGED = {"at": 0, "patch": ""}


def choice(options: Sequence[_T], number: int) -> _T:
    return options[number % len(options)]


def damaged(data: bytes, case: Case) -> bytes:
    """With the case's `patch` written over it at `at`, to reach what no well-formed file does."""
    at, patch = case["at"] % (len(data) + 1), case["patch"].encode("latin-1", "replace")
    return data[:at] + patch + data[at + len(patch) :]


def unless_refused(read: Callable[..., _T], *arguments: Any, **options: Any) -> _T | None:
    """A refusal is one short line."""
    try:
        return read(*arguments, **options)
    except SpeccError as error:
        assert "\n" not in str(error), f"the refusal {str(error)[:300]!r} is not one line"
        assert len(str(error)) <= 2000, f"the refusal {str(error)[:300]!r} is too long"
        return None


def strict_json(text: str | bytes) -> Any:
    """As a client in another language reads it."""

    def refuse(constant: str) -> None:
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)
