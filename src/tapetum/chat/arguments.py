"""A call's arguments in the types that its tool's JSON schema gives them."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tapetum.errors import brief

Schema = Mapping[str, Any]
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,), "integer": (int,), "number": (int, float), "boolean": (bool,),
    "array": (list,), "object": (dict,), "null": (type(None),),
}  # fmt: skip
_LONGEST_LITERAL = 2**20  # Python's parser takes hundreds of bytes a character


class Untyped(str):
    """A value from between tags, where 3 and "3" look the same."""


def typed_arguments(arguments: dict[str, Any], parameters: Schema) -> dict[str, Any]:
    """Raises `ValueError` for one that cannot be of its type. An argument that is not required may be null."""
    typed = {}
    for name, value in arguments.items():
        choices = _choices(parameters.get("properties", {}).get(name, {}), parameters)
        if choices and name not in parameters.get("required", ()):
            choices.setdefault("null", {})
        try:
            typed[name] = _typed(value, choices, parameters)
        except (ValueError, RecursionError):
            kinds = " or ".join(kind for kind in choices if kind != "null")
            raise ValueError(f"the argument {name} must be of type {kinds}, and is {brief(value, 80)}") from None
    return typed


def _choices(schema: Any, root: Schema) -> dict[str, Schema]:
    """The schema for each type that a value may have. It is empty where any value will do."""
    if not isinstance(schema, Mapping):
        return {}
    if "$ref" in schema:
        return _choices(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]), root)
    if alternatives := [_choices(one, root) for one in schema.get("anyOf") or schema.get("oneOf") or ()]:
        return {kind: own for one in alternatives for kind, own in one.items()} if all(alternatives) else {}
    kinds = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    kinds = [str(kind).lower() for kind in kinds] + ["null"] * bool(schema.get("nullable"))
    return dict.fromkeys(kinds, schema) if set(kinds) <= _TYPES.keys() else {}


def _decoded(text: str) -> Any:
    """As JSON, or as Python prints it, which is how some templates write a list."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if len(text) <= _LONGEST_LITERAL:
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
    return str(text)


def _readings(value: Any) -> list[Any]:
    """What a value may have been meant as, the likeliest first."""
    if isinstance(value, str):
        decoded = _decoded(value)
        is_structure = isinstance(value, Untyped) and (decoded is None or isinstance(decoded, list | dict))
        return [decoded, str(value)] if is_structure else [str(value), *_readings_of_number(decoded)]
    return _readings_of_number(value) + ([json.dumps(value)] if type(value) in (int, float) else [])


def _readings_of_number(value: Any) -> list[Any]:
    return [value, int(value)] if isinstance(value, float) and value.is_integer() else [value]


def _typed(value: Any, choices: dict[str, Schema], root: Schema) -> Any:
    if not choices:
        return _decoded(value) if isinstance(value, Untyped) else value
    for reading in _readings(value):
        kind = next((kind for kind in choices if type(reading) in _TYPES[kind]), None)
        if kind == "array":
            items = _choices(choices[kind].get("items"), root)
            return [_typed(item, items, root) for item in reading]
        if kind == "object":
            known = choices[kind].get("properties", {})
            return {key: _typed(item, _choices(known.get(key), root), root) for key, item in reading.items()}
        if kind is not None:
            return reading
    # transformers calls any class that it does not know an object, such as an enum or a path.
    if "properties" not in choices.get("object", {"properties": None}) and not str(value).lstrip().startswith("{"):
        return str(value) if isinstance(value, str) else value
    raise ValueError(value)
