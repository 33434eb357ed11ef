"""Frozen dataclasses to JSON and back. Reading checks every value against its annotation."""

import json
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

_T = TypeVar("_T")
_Reader = Callable[[Any], Any]
_JSON_NAMES = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}


class RecordError(ValueError):
    """A value that does not fit. A record's `__post_init__` raises it too."""

    def __init__(self, problem: str, *path: object) -> None:
        super().__init__(f"{'.'.join(map(str, path)) or 'it'} {problem}")
        self.problem, self.path = problem, path


def to_json(record: object) -> str:
    return json.dumps(record, default=vars, separators=(",", ":"))


def from_json(kind: type[_T], value: Any) -> _T:
    """`value` is parsed JSON. Unknown keys are ignored, and a missing one takes its field's default."""
    return _reader(kind)(value)  # type: ignore[arg-type]


@cache
def _reader(kind: Any) -> _Reader:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda value: value
    if kind is float:
        return lambda value: value if type(value) is float else float(_expect(int, value))
    if is_dataclass(kind):
        return _record_reader(kind)
    if origin is UnionType:
        (read,) = (_reader(each) for each in arguments if each is not NoneType)
        return lambda value: None if value is None else read(value)
    if origin is Mapping:
        read = _reader(arguments[1])
        return lambda value: {key: _within(key, read, each) for key, each in _expect(dict, value).items()}
    if origin is tuple and arguments[-1] is ...:
        read = _reader(arguments[0])
        return lambda value: tuple([_within(i, read, each) for i, each in enumerate(_expect(list, value))])
    if origin is tuple:
        return _row_reader(arguments)
    return lambda value: _expect(kind, value)


def _record_reader(kind: Any) -> _Reader:
    readers = {name: _reader(each) for name, each in get_type_hints(kind).items()}
    required = {each.name for each in fields(kind) if each.default is each.default_factory is MISSING}

    def read(value: Any) -> Any:
        if missing := required - _expect(dict, value).keys():
            raise RecordError("is missing", min(missing))
        return kind(**{key: _within(key, readers[key], x) for key, x in value.items() if key in readers})

    return read


def _row_reader(kinds: tuple[type, ...]) -> _Reader:
    """A short list of plain values, such as an operand. A plan has tens of thousands."""

    def read(value: Any) -> tuple[Any, ...]:
        if tuple(map(type, _expect(list, value))) != kinds:
            expected = ", ".join(_JSON_NAMES[each] for each in kinds)
            raise RecordError(f"is {reprlib.repr(value)}, not a list of {expected}")
        return tuple(value)

    return read


def _expect(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise RecordError(f"is {reprlib.repr(value)}, not {_JSON_NAMES[kind]}")
    if isinstance(value, int) and value.bit_length() > 63:
        raise RecordError("does not fit in 64 bits")
    return value


def _within(key: object, read: _Reader, value: Any) -> Any:
    try:
        return read(value)
    except RecordError as error:
        raise RecordError(error.problem, key, *error.path) from None
