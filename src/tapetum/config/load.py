"""A YAML file and dotted overrides into a `Config`."""

import difflib
import glob
import os
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from tapetum.config.base import Section
from tapetum.config.data import DataSource, RewardTerm, is_list_of_paths
from tapetum.config.schema import Config, Tool
from tapetum.errors import UserError, brief

_PATHS = ("model.path", "model.lora.path", "teacher.path", "data.template", "data.media_root")
_ROWS = ("data.train", "data.eval")
_NAMED_ROWS = ("data.train.", "data.eval.")
_CODE = ("reward", "eval.reward", "tools", "environment", "callbacks", "algorithm.advantage", "algorithm.loss")
_DEEPEST = 50
_MOST_VALUES = 10**6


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

    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > _DEEPEST:
            raise yaml.MarkedYAMLError(problem="it is nested too deeply", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_document(self, node: Any) -> Any:
        """Aliases can make a small file endless."""
        unseen = [(node, 0)]
        for _ in range(_MOST_VALUES):
            if not unseen:
                return super().construct_document(node)
            inner, depth = unseen.pop()
            if depth > 2 * _DEEPEST:
                break
            held = inner if isinstance(inner, tuple) else inner.value
            unseen += [(item, depth + 1) for item in held] if not isinstance(held, str) else []
        raise yaml.MarkedYAMLError(problem="its aliases repeat too many values", problem_mark=node.start_mark)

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
        if isinstance(value, Mapping) and key not in ("reward", "eval.reward", "tools", *_ROWS):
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
        prose = key in (*_PATHS, *_ROWS, "output", "data.system_prompt", "data.response_prefix")
        try:
            as_yaml = text == "null" or key.startswith(_FREE_FORM) or (text.startswith(("[", "{")) and not prose)
            if key == "rollout.stop":  # which may well be a bracket
                as_yaml = text == "null" or (text.startswith("[") and text.endswith("]"))
            if key in _ROWS and text[:1] + text[-1:] in ("[]", "{}"):
                as_yaml = not os.path.exists(text)
            values[key] = yaml.load(text, _Loader) if as_yaml else text
        except (yaml.YAMLError, ValueError) as error:
            raise UserError(f"{key}: cannot read the value: {error}") from error
    return values


def read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = yaml.load(file, _Loader) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"cannot read the config {path}: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"the config {path} must be a mapping of keys to values")
    return flatten(values)


def _locate(value: Any, folders: Sequence[Path], separator: str) -> Any:
    """Make a path absolute by the first folder that holds it. A suffix such as `@split` or `:function` stays."""
    if is_list_of_paths(value):
        return [_locate(item, folders, separator) for item in value]
    if not isinstance(value, str) or not value:
        return value
    for name in (value, value.rpartition(separator)[0]):
        for folder in folders:
            try:
                path = folder / Path(name).expanduser()
                is_pattern = "{{" not in name and any(sign in name for sign in "*?[")
                if name and (path.exists() or (is_pattern and next(glob.iglob(str(path), recursive=True), None))):
                    return str(path.absolute()) + value[len(name) :]
            except (OSError, RuntimeError, ValueError):  # text that cannot be a path, such as a long template
                continue
    return value


def require_known(values: Mapping[str, Any]) -> None:
    for key in flatten(values):
        if key not in KEYS and not key.startswith(_FREE_FORM + _NAMED_ROWS):
            raise UserError(_unknown(key))


def load_config(path: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """A relative path in the file is looked for beside the file first; in an override, in the working folder."""
    changes = flatten(overrides or {})
    values = read_file(Path(path)) if path else {}
    for given, other in (("steps", "epochs"), ("epochs", "steps")):
        if changes.get(given) is not None:
            values.pop(other, None)
    require_known(values | changes)
    nested: dict[str, Any] = {}
    for key, value in {**values, **changes}.items():
        *sections, name = key.split(".")
        section = nested
        for part in sections:
            section[part] = dict(section[part]) if isinstance(section.get(part), dict) else {}
            section = section[part]
        section[name] = value
    try:
        config = Config.model_validate(nested)
    except ValidationError as error:
        raise UserError("\n".join(map(_explain, error.errors()))) from None

    def folders(key: str) -> list[Path]:
        overridden = any(f"{changed}.".startswith(f"{key}.") for changed in changes)
        beside = [Path(path).parent] if path else []
        if key in changes:
            return [Path()]
        return [Path(), *beside] if overridden else [*beside, Path()]

    located = {key: _locate(lookup(config, key), folders(key), "@") for key in _PATHS}
    located |= {key: _locate_rows(lookup(config, key), folders(key)) for key in _ROWS}
    located |= {key: _locate_code(lookup(config, key), folders(key)) for key in _CODE}
    located["output"] = str(Path(config.output).expanduser().absolute())
    return config.with_values(located)


def _locate_rows(value: Any, folders: Sequence[Path]) -> Any:
    if isinstance(value, DataSource):
        paths = {name: _locate(getattr(value, name), folders, "@") for name in ("path", "template", "media_root")}
        return value.with_values({**paths, "reward": _locate_code(value.reward, folders)})
    if type(value) is dict:
        return {name: _locate_rows(source, folders) for name, source in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], DataSource):
        return [_locate_rows(source, folders) for source in value]
    return _locate(value, folders, "@")


def _locate_code(value: Any, folders: Sequence[Path]) -> Any:
    if isinstance(value, list):
        return [_locate_code(item, folders) for item in value]
    if isinstance(value, RewardTerm | Tool):
        return value.with_values({"function": _locate_code(value.function, folders)})
    return _locate(value, folders, ":") if isinstance(value, str) and ":" in value else value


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
