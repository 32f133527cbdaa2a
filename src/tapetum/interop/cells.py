"""A row's cells by name, and the lists that people write into them."""

import ast
import json
from collections.abc import Collection, Iterable
from typing import Any

from tapetum.errors import RowError, brief

_LONGEST_LITERAL = 2**20  # Python's parser takes hundreds of bytes a character


def cell_named(values: dict[str, Any], name: str) -> Any:
    """By name in any letter case. A dot reaches into a nested column."""
    if name in values:
        return values[name]
    wanted = name.lower()
    for column, value in values.items():
        column = str(column).strip().lower()
        if column == wanted:
            return value
        if isinstance(value, dict) and wanted.startswith(f"{column}."):
            return cell_named(value, name[len(column) + 1 :])
    return None


class Columns:
    """A row's cells, and a record of which column has filled which role. `ignored` ones fill none."""

    def __init__(self, values: dict[str, Any], ignored: Collection[str] = ()) -> None:
        self.values = values
        self.ignored = {name.lower() for name in ignored}
        self.roles: dict[str, list[str]] = {}

    def get(self, name: str) -> Any:
        """None for a cell that is missing, null or an empty list."""
        cell = None if name.lower() in self.ignored else cell_named(self.values, name)
        return None if isinstance(cell, list) and not cell else cell

    def first(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if self.get(name) is not None), None)

    def take(self, role: str, *names: str | None) -> Any:
        """The first of those cells that holds something."""
        if (name := self.first(filter(None, names))) is None:
            return None
        self.roles.setdefault(role, []).append(name)
        return self.get(name)


def parse_list(text: str) -> list[Any] | None:
    return value if isinstance(value := parse_structure(text), list) else None


def parse_structure(text: str) -> list[Any] | dict[Any, Any] | None:
    """In JSON, or as Python prints one, which is how pandas writes it to a CSV file."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        try:
            value = ast.literal_eval(text) if len(text) <= _LONGEST_LITERAL else None
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
    return value if isinstance(value, list | dict) else None


def from_json(value: Any, what: str) -> Any:
    """A structure that may be stored as text."""
    try:
        return json.loads(value) if isinstance(value, str) else without_nulls(value)
    except ValueError:
        raise RowError(f"{what} must be JSON, and this is {brief(value)}") from None


def present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def without_nulls(value: Any) -> Any:
    """Arrow gives every struct the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in present(value).items()}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def without(fields: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in keys}
