"""Finding a row's cells, and reading the lists that people write into them."""

import ast
import json
from typing import Any

from tapetum.config.data import DataConfig
from tapetum.types import ListText

USUAL_NAMES = {
    "prompt": ["prompt", "problem", "question", "messages", "conversations", "conversation", "query"],
    "images": ["images", "image"],
    "videos": ["videos", "video"],
    "answer": ["reward_model.ground_truth", "answer", "solution", "ground_truth"],
    "response": ["response", "completion", "output"],
}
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


def find_column(values: dict[str, Any], role: str, config: DataConfig) -> tuple[str | None, Any]:
    """The first column for this role that holds something, with its cell."""
    chosen = getattr(config.columns, role, None)
    for name in USUAL_NAMES[role] if chosen is None else [chosen]:
        cell = cell_named(values, name)
        if cell is not None and not (isinstance(cell, list) and not cell):
            return name, cell.items if role == "answer" and isinstance(cell, ListText) else cell
    return None, None


def find(values: dict[str, Any], role: str, config: DataConfig) -> Any:
    return find_column(values, role, config)[1]


def parse_list(text: str) -> list[Any] | None:
    """A list in JSON, or as Python prints one, which is how pandas writes it to a CSV file."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        try:
            value = ast.literal_eval(text) if len(text) <= _LONGEST_LITERAL else None
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
    return value if isinstance(value, list) else None


def without_nulls(value: Any) -> Any:
    """Arrow gives every struct the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
