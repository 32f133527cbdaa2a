"""Read and write YAML 1.2, in which `1e-3` is a number and `no` is text."""

import io
from typing import IO, Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

_DEEPEST = 50
_MOST_VALUES = 10**6


class _CoreSchema(SafeConstructor):
    """The library keeps two types of YAML 1.1: a date, and a lone `=`. Both stay text here."""


for _tag in ("timestamp", "value"):
    _CoreSchema.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_yaml_str)


def load_yaml(source: str | IO[bytes]) -> Any:
    """Raises `ValueError` with the cause and the line."""
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _CoreSchema
    reader.max_depth = _DEEPEST
    try:
        document = reader.load(source)
    except YAMLError as error:
        raise ValueError(str(error).partition("To suppress this check")[0].strip()) from error
    # Aliases can make a small file endless.
    unseen = [document]
    for _ in range(_MOST_VALUES):
        if not unseen:
            return document
        value = unseen.pop()
        if isinstance(value, dict | list):
            unseen += value.values() if isinstance(value, dict) else value
    raise ValueError("its aliases repeat too many values")


def dump_yaml(values: dict[str, Any]) -> str:
    writer = YAML(typ="safe", pure=True)
    writer.default_flow_style = False
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.dump(values, text := io.StringIO())
    return text.getvalue()
