"""Make the paths in a config absolute, before it is validated."""

import glob
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tapetum.config.data import is_named, lists_sources

PATHS = ("model.path", "model.lora.path", "teacher.path", "data.template", "data.media_root")
ROWS = ("data.train", "data.eval")
_CODE = ("reward", "eval.reward", "tools", "environment", "agent", "callbacks", "algorithm.advantage", "algorithm.loss")


def with_absolute_paths(values: Mapping[str, Any], folders: Sequence[Path]) -> dict[str, Any]:
    """`values` go by dotted keys. Each relative path is looked for in the `folders`, in order."""
    located = dict(values)
    for key, value in values.items():
        if key in PATHS:
            located[key] = _path(value, folders)
        elif key.startswith(ROWS):
            located[key] = _rows(value, key.rpartition(".")[2], folders)
        elif key in _CODE:
            listed = key == "tools" and isinstance(value, str)
            located[key] = _code([part.strip() for part in value.split(",")] if listed else value, folders)
    return located


def _path(value: Any, folders: Sequence[Path], separator: str = "@") -> Any:
    """A suffix such as `@split` or `:function` stays."""
    if not isinstance(value, str | Path):
        return value
    text = str(value)
    for name in filter(None, (text, text.rpartition(separator)[0])):
        for folder in folders:
            try:
                path = folder / Path(name).expanduser()
                is_pattern = "{{" not in name and any(sign in name for sign in "*?[")
                if path.exists() or (is_pattern and next(glob.iglob(str(path), recursive=True), None)):
                    return str(path.absolute()) + text[len(name) :]
            except (OSError, RuntimeError, ValueError):  # text that cannot be a path, such as a long template
                continue
    return text


def _rows(value: Any, name: str, folders: Sequence[Path]) -> Any:
    """A path, a set with its keys, or several of either. Rows that are given in Python stay as they are."""
    if name == "reward":
        return _code(value, folders)
    if name in ("name", "weight", "system_prompt", "columns"):
        return value
    if is_named(value):
        return {key: _rows(item, key, folders) for key, item in value.items()}
    return [_rows(item, name, folders) for item in value] if lists_sources(value) else _path(value, folders)


def _code(value: Any, folders: Sequence[Path]) -> Any:
    """`file.py:name`, a list, a term with its `function`, or a mapping of functions to weights."""
    if isinstance(value, list | tuple):
        return [_code(item, folders) for item in value]
    if isinstance(value, dict) and "mcp" in value:
        return {**value, "mcp": _command(value["mcp"], folders)}
    if isinstance(value, dict) and "function" in value:
        return {**value, "function": _code(value["function"], folders)}
    if isinstance(value, dict):
        return {_code(function, folders): weight for function, weight in value.items()}
    return _path(value, folders, ":") if isinstance(value, str) and ":" in value else value


def _command(value: Any, folders: Sequence[Path]) -> Any:
    """Of its words, those that have a dot or a slash may be paths."""
    if isinstance(value, list):
        return [_path(word, folders) if re.search("[./]", str(word)) else word for word in value]
    with suppress(ValueError):  # validation names the fault
        if isinstance(value, str) and (found := _command(words := shlex.split(value), folders)) != words:
            return shlex.join(found)
    return value
