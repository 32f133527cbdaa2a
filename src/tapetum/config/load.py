"""A YAML file and dotted overrides into a `Config`."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from tapetum.config.schema import Config, RewardTerm, Section
from tapetum.errors import UserError

_PATHS = ("model.path", "data.train", "data.eval", "data.template")


def _leaves(section: Section, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        yield from (
            _leaves(value, f"{prefix}{name}.") if isinstance(value, Section) else [(prefix + name, field.annotation)]
        )


KEYS = dict(_leaves(Config()))
_FREE_FORM = tuple(f"{key}." for key, kind in KEYS.items() if kind == dict[str, Any])


class _Loader(yaml.SafeLoader):
    """PyYAML lets the second of two equal keys win, which would drop a whole section without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value} appears twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in ("reward", "data.train", "data.eval"):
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
            raise UserError(f"expected key=value, got {argument!r}")
        prose = key in (*_PATHS, "output", "data.system_prompt")
        try:
            as_yaml = text == "null" or key.startswith(_FREE_FORM) or (text.startswith(("[", "{")) and not prose)
            values[key] = yaml.load(text, _Loader) if as_yaml else text
        except yaml.YAMLError as error:
            raise UserError(f"{key}: cannot read the value: {error}") from error
    return values


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = yaml.load(file, _Loader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"cannot read the config {path}: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"the config {path} must be a mapping of keys to values")
    return flatten(values)


def _locate(value: Any, folders: Sequence[Path], separator: str) -> Any:
    """Make a path absolute by the first folder that holds it. A suffix such as `@split` or `:function` stays."""
    if not isinstance(value, str) or not value:
        return value
    for name in (value, value.rpartition(separator)[0]):
        for folder in folders:
            try:
                if name and (path := folder / Path(name).expanduser()).exists():
                    return str(path.absolute()) + value[len(name) :]
            except (OSError, RuntimeError):  # text that cannot be a path, such as a long template
                continue
    return value


def load_config(path: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """A relative path in the file is looked for beside the file first; in an override, in the working folder."""
    changes = flatten(overrides or {})
    values = {**(_read_file(Path(path)) if path else {}), **changes}
    nested: dict[str, Any] = {}
    for key, value in values.items():
        if key not in KEYS and not key.startswith(_FREE_FORM):
            raise UserError(_unknown(key))
        *sections, name = key.split(".")
        section = nested
        for part in sections:
            if not isinstance(section.get(part), dict):
                section[part] = {}
            section = section[part]
        section[name] = value
    try:
        config = Config.model_validate(nested)
    except ValidationError as error:
        raise UserError("\n".join(map(_explain, error.errors()))) from None

    def folders(key: str) -> list[Path]:
        return [Path(path).parent, Path()] if path and key not in changes else [Path()]

    located = {key: _locate(lookup(config, key), folders(key), "@") for key in _PATHS}
    located["reward"] = [_locate_reward(term, folders("reward")) for term in config.reward]
    located["output"] = str(Path(config.output).expanduser().absolute())
    return config.with_values(located)


def _locate_reward(term: RewardTerm, folders: Sequence[Path]) -> RewardTerm:
    if isinstance(term.function, str) and ":" in term.function:
        return term.with_values({"function": _locate(term.function, folders, ":")})
    return term


def lookup(config: Config, key: str) -> Any:
    return reduce(getattr, key.split("."), config)


def require(config: Config, *keys: str) -> None:
    for key in keys:
        value = lookup(config, key)
        if value is None or (isinstance(value, str | list) and not value):
            raise UserError(f"{key} is not set. Give it in the config file, or as {key}=...")


def suggestion(word: str, known: Sequence[str], likeness: float = 0.5) -> str:
    close = difflib.get_close_matches(word, known, 1, likeness)
    return f" Did you mean {close[0]}?" if close else ""


def _unknown(key: str) -> str:
    if inside := [known for known in KEYS if known.startswith(f"{key}.")]:
        return f"{key} is a section, not a value. Set one of its keys, such as {inside[0]}."
    same_name = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]]
    return f"Unknown key {key}." + (suggestion(key, same_name, 0) or suggestion(key, list(KEYS)))


def _explain(error: Any) -> str:
    key = ".".join(str(part) for part in error["loc"])
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "extra_forbidden":
        return f"Unknown key {key}." + suggestion(str(error["loc"][-1]), list(RewardTerm.model_fields))
    return f"{key}: {error['msg']}, got {error['input']!r}"
