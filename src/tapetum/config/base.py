"""What every section of the config is made of."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer


def path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def describe(value: Any) -> Any:
    """A Python object cannot go into `config.yaml`, so its name does."""
    if value is None or isinstance(value, str):
        return value
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def comma_separated(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int) else value


def listed(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def refuse(faults: dict[str, Any]) -> None:
    if fault := next((text for text, present in faults.items() if present), None):
        raise ValueError(fault)


Text = Annotated[str, BeforeValidator(path_as_text)]
Function = Annotated[str | Callable[..., Any], PlainSerializer(describe)]  # a built-in's name, or `file.py:name`


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
