"""A YAML file and dotted overrides into a `Config`."""

import difflib
import os
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tapetum.config.base import Section
from tapetum.config.data import DataSource, RewardTerm
from tapetum.config.paths import PATHS, ROWS, with_absolute_paths
from tapetum.config.schema import Config
from tapetum.config.syntax import load_yaml
from tapetum.errors import UserError, brief


def _leaves(section: Section, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        yield from (
            _leaves(value, f"{prefix}{name}.") if isinstance(value, Section) else [(prefix + name, field.annotation)]
        )


KEYS = dict(_leaves(Config()))
_FREE_FORM = tuple(f"{key}." for key, kind in KEYS.items() if kind == dict[str, Any])


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in ("reward", "eval.reward", "tools", *ROWS):
            flat |= flatten(value, f"{key}.")
        elif value is not None or not any(known.startswith(f"{key}.") for known in (*KEYS, *_FREE_FORM)):
            flat[key] = value  # a section with nothing under it is left out
    return flat


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    """Text stays as typed, for the schema to convert. Only lists, mappings and untyped keys are read as YAML."""
    values: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise UserError(f"expected key=value, got {brief(argument)!r}")
        prose = key in (*PATHS, *ROWS, "output", "data.system_prompt", "data.response_prefix")
        try:
            as_yaml = text == "null" or key.startswith(_FREE_FORM) or (text.startswith(("[", "{")) and not prose)
            if key == "rollout.stop":  # which may well be a bracket
                as_yaml = text == "null" or (text.startswith("[") and text.endswith("]"))
            if key in ROWS and text[:1] + text[-1:] in ("[]", "{}"):
                as_yaml = not os.path.exists(text)
            values[key] = load_yaml(text) if as_yaml else text
        except ValueError as error:
            raise UserError(f"{key}: cannot read the value: {error}") from error
    return values


def read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = load_yaml(file) or {}
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the config {path}: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"the config {path} must be a mapping of keys to values")
    return flatten(values)


def require_known(values: Mapping[str, Any]) -> None:
    for key in flatten(values):
        if key not in KEYS and not key.startswith((*_FREE_FORM, "data.train.", "data.eval.")):
            raise UserError(_unknown(key))


def load_config(path: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """A relative path in the file is looked for beside the file first; in an override, in the working folder."""
    changes = with_absolute_paths(flatten(overrides or {}), [Path()])
    values = with_absolute_paths(read_file(Path(path)), [Path(path).parent, Path()]) if path else {}
    for given, other in (("steps", "epochs"), ("epochs", "steps")):
        if changes.get(given) is not None:
            values.pop(other, None)
    require_known(values | changes)
    return _validated(values | changes)


def completed(config: Config, values: Mapping[str, Any]) -> Config:
    """The config with values under these dotted keys, validated as a whole."""
    return _validated({**_given(config), **values})


def _given(section: Section) -> dict[str, Any]:
    values = {name: getattr(section, name) for name in section.model_fields_set}
    return {name: _given(value) if isinstance(value, Section) else value for name, value in values.items()}


def _validated(values: Mapping[str, Any]) -> Config:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        section = nested
        for part in sections:
            section[part] = dict(section[part]) if isinstance(section.get(part), dict) else {}
            section = section[part]
        section[name] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        raise UserError("\n".join(map(_explain, error.errors()))) from None


def lookup(config: Config, key: str) -> Any:
    return reduce(getattr, key.split("."), config)


def require(config: Config, *keys: str) -> None:
    for key in keys:
        value = lookup(config, key)
        if value is None or (isinstance(value, str | list) and not value):
            raise UserError(f"{key} is not set. Give it in the config file, or as {key}=...")


def suggestion(word: str, known: Sequence[str], likeness: float = 0.7) -> str:
    close = difflib.get_close_matches(word, known, 1, likeness)
    return f" Did you mean {close[0]}?" if close else ""


def _unknown(key: str) -> str:
    """Only a key with a like last part is suggested, since a shared section makes any two keys look alike."""
    if inside := [known for known in KEYS if known.startswith(f"{key}.")]:
        return f"{key} is a section, not a value. Set one of its keys, such as {inside[0]}."
    key = brief(key)
    name = key.rpartition(".")[2]
    names = {known: known.rpartition(".")[2] for known in KEYS}
    alike = [name] if name in names.values() else difflib.get_close_matches(name, set(names.values()), 3, 0.75)
    candidates = [known for known in KEYS if names[known] in alike]
    return f"Unknown key {key}." + (suggestion(key, candidates, 0) or suggestion(key, list(KEYS), 0.9))


def _explain(error: Any) -> str:
    key = ".".join(str(part) for part in error["loc"])
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "extra_forbidden":
        return f"Unknown key {key}." + suggestion(
            str(error["loc"][-1]), [*RewardTerm.model_fields, *DataSource.model_fields]
        )
    return f"{key}: {error['msg']}, got {reprlib.repr(error['input'])}"
