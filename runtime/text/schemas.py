"""What a JSON Schema says of a value's type, for the formats in which the text does not."""

from collections.abc import Iterator, Mapping
from typing import Any

from specc.runtime.errors import SpeccError

MAX_ALTERNATIVES = 256
Schema = Mapping[str, Any]
TYPES = {"string": str, "boolean": bool, "integer": int, "number": float, "array": list, "object": dict}
ALL_TYPES = (*TYPES, "null")


def referred(reference: Any, root: Schema) -> Any:
    """True, which allows anything, unless it is a path within the schema."""
    value: Any = root
    if not (isinstance(reference, str) and reference.startswith("#")):
        return True
    for key in reference.split("/")[1:]:
        value = value.get(key, True) if isinstance(value, dict) else True
    return value


def alternatives(schema: Any, root: Schema) -> Iterator[Schema]:
    """Schemas with no reference or union at their top, of which a value fits at least one."""
    waiting, seen = [schema], set[int]()
    while waiting:
        if id(each := waiting.pop()) in seen or each is False:
            continue
        seen.add(id(each))
        if len(seen) > MAX_ALTERNATIVES:
            raise SpeccError(f"a value has over {MAX_ALTERNATIVES} alternatives and references; use an enum")
        if not isinstance(each, dict):
            yield {}
        elif "$ref" in each:
            waiting.append(referred(each["$ref"], root))
        elif isinstance(union := each.get("anyOf", each.get("oneOf")), list) and "type" not in each:
            waiting += reversed(union)
        elif isinstance(only := each.get("allOf"), list) and len(only) == 1 and "type" not in each:
            waiting += only
        else:
            yield each


def listed_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def type_of(value: Any) -> str:
    return next((name for name, kind in TYPES.items() if type(value) is kind), "null")


def types_of(schema: Schema) -> list[str]:
    """Of one alternative."""
    if (values := listed_values(schema)) is not None:
        return list(dict.fromkeys(map(type_of, values)))
    given = schema.get("type", "object" if "properties" in schema else None)
    return [each for each in ALL_TYPES if each in (given if isinstance(given, list) else [given])] or [
        *ALL_TYPES
    ]


def argument_types(parameters: Schema, key: str) -> set[str]:
    properties = (outer := next(alternatives(parameters, parameters), {})).get("properties")
    schema = properties[key] if isinstance(properties, dict) and key in properties else None
    schema = outer.get("additionalProperties") or True if schema is None else schema
    return {name for each in alternatives(schema, parameters) for name in types_of(each)}
