"""The errors that a user can act on."""

import json
import reprlib
from datetime import datetime, time

from tapetum.types import Label


class UserError(Exception):
    """A mistake in the config, data, reward or checkpoint. The command line prints it and exits 2."""


class RowError(UserError):
    """One row of a dataset cannot be used."""


class PromptTooLong(RowError):
    """The row is sound, but its prompt is over `data.max_prompt_tokens`."""


class Diverged(UserError):
    """The model gives log-probabilities that are not finite. Its state must not be saved."""

    def __init__(self, step: int) -> None:
        cause = "Lower optim.lr. That state was not saved." if step else "Its weights, or model.dtype, cannot be used."
        when = f"After step {step}" if step else "Before any training,"
        super().__init__(f"{when} the model's log-probabilities are not finite (NaN). {cause}")


def printable(text: str) -> str:
    """Control characters in a row or a response must not act on the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def valid_text(value: object) -> str:
    """Its text, less any half of a surrogate pair, which UTF-8 cannot hold."""
    return str(value).encode(errors="replace").decode()


def as_text(value: object) -> str:
    """A value of a row as text. A dict or a list is JSON."""
    if isinstance(value, Label):
        return value.name
    if isinstance(value, datetime) and value.time() == time():  # Arrow reads a date in JSON as its midnight
        return value.date().isoformat()
    is_structure = isinstance(value, dict | list | tuple)
    return json.dumps(value, ensure_ascii=False, default=as_text) if is_structure else str(value)


def brief(value: object, limit: int = 120) -> str:
    """A short piece of a value, for a message."""
    text = value if isinstance(value, str) else reprlib.repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."
