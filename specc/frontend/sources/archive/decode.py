"""Decodes an archive's JSON into torch's schema classes, checking every value on the way.

torch's own decoder checks no types, and its deserializer pastes names into Python source. Here a string
must be an identifier unless `_STRING_RULES` says otherwise, so a field that a later torch adds is held
to the strict rule too.
"""

import dataclasses
import re
import typing
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import Any

from torch._export.serde import schema
from torch._export.serde.union import _Union

from specc.frontend.sources.archive.allowed import NeedsTrustError, is_plain_expression, is_plain_operator
from specc.frontend.sources.messages import one_line

MAX_DEPTH = 128

_Rule = tuple[str, Callable[[str], object]]
_NAME: _Rule = ("name", lambda text: not text or text.isidentifier())
_ATTRIBUTE_PATH: _Rule = ("tensor name", re.compile(r"[\w.:/ -]*").fullmatch)
_DATA: _Rule = ("text", lambda text: True)  # Never evaluated, and printed only through repr.

_STRING_RULES: dict[str, _Rule] = {
    "target": ("operator", is_plain_operator),
    "as_operator": ("operator argument", lambda text: False),
    "class_fqn": ("custom object", lambda text: False),
    "expr_str": ("shape expression", is_plain_expression),
    "range_constraints": ("shape expression", is_plain_expression),
    **dict.fromkeys(("parameter_name", "buffer_name", "tensor_constant_name", "config"), _ATTRIBUTE_PATH),
    **dict.fromkeys(("as_string", "as_strings", "torch_version", "path_name"), _DATA),
    # `strip_program` has already filtered or rebuilt these.
    **dict.fromkeys(("metadata", "in_spec", "out_spec"), _DATA),
}


def decode(kind: Any, value: Any, field: str = "", depth: int = 0) -> Any:
    """Raises `NeedsTrustError` for what could run code, and `ValueError` for what is malformed."""
    if depth > MAX_DEPTH:
        raise ValueError(f"nested over the limit of {MAX_DEPTH} levels")
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if type(None) in arguments:
        return None if value is None else decode(arguments[0], value, field, depth)
    if origin is list:
        return [decode(arguments[0], item, field, depth + 1) for item in _expect(list, value, field)]
    if origin is dict:
        return {
            decode(str, key, field): decode(arguments[1], item, field, depth + 1)
            for key, item in _expect(dict, value, field).items()
        }
    if kind is schema.Device:
        # Whatever device it was exported on, it is read on the CPU.
        return schema.Device(type="cpu")
    if dataclasses.is_dataclass(kind):
        return _decode_record(kind, _expect(dict, value, field), depth)
    if kind is str:
        what, is_allowed = _STRING_RULES.get(field, _NAME)
        if not is_allowed(_expect(str, value, field)):
            raise NeedsTrustError(f"the {what} {one_line(value, 80)}")
        return value
    if kind is float:
        return float(value)  # Infinities are written as strings.
    if issubclass(kind, IntEnum):
        return kind(_expect(int, value, field))
    return _expect(kind, value, field)


def _decode_record(kind: Any, value: dict[str, Any], depth: int) -> Any:
    types = _field_types(kind)
    fields = {key: decode(types[key], item, key, depth + 1) for key, item in value.items() if key in types}
    if not issubclass(kind, _Union):
        return kind(**fields)
    if len(fields) != 1:
        raise ValueError(f"unknown {kind.__name__} {list(value)}")
    return kind.create(**fields)


@cache
def _field_types(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind, globalns=vars(schema))
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _expect(kind: type, value: Any, field: str) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{field or 'the top level'} is a {type(value).__name__}, expected {kind.__name__}")
    return value
