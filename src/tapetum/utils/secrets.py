"""Keep the keys and passwords in a user's `kwargs` out of everything that a run writes."""

import os
import re
from collections.abc import Mapping
from typing import Any

from tapetum.errors import UserError

MASK = "<masked>"
_VARIABLE = re.compile(r"\$\{([A-Z_][A-Z0-9_]+)\}")
_SECRET_NAME = re.compile(
    r"(api|access|private|subscription|license)_?key|secret|passw(or)?d|passphrase|credential|authorization|cookie"
    r"|(hf|hub|api|auth|access|bearer|session)_?token|(^|_)(auth|pwd)$"
)
_MAYBE_SECRET_NAME = re.compile(r"(^|_)(key|token)$")  # such as `judge_key`, but also `answer_key`
_HARMLESS_VALUE = re.compile(r"[a-z_. ]{0,20}|<[^<>]*>")  # a column's name, or a model's token
_SECRET_IN_TEXT = re.compile(
    r"\b(?:sk-|hf_|gh[pousr]_|xox[abp]-|AIza|AKIA)[\w-]{12,}|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?<=://)[^/@\s:$]*:[^/@\s$]+(?=@)|(?:(?<=[?&_-]key=)|(?<=[?&_]token=))[^&\s$]+"
)
_in_use: set[str] = set()  # the secrets that this process has handed to a user's code


def _is_secret(name: str, value: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()
    if not value or _VARIABLE.search(value) or name.endswith(("_variable", "_env", "_file", "_path")):
        return False
    return bool(_SECRET_NAME.search(name) or (_MAYBE_SECRET_NAME.search(name) and not _HARMLESS_VALUE.fullmatch(value)))


def masked(value: Any, name: str = "", in_kwargs: bool = False) -> Any:
    """The settings under `name`, as they may be written down. A `${VARIABLE}` is no secret, and stays."""
    in_kwargs = in_kwargs or bool(re.search(r"(?<!template_)kwargs|vllm(\.|$)|(^|\.)(url|mcp|env|headers)$", name))
    if isinstance(value, Mapping):
        inherited = name if in_kwargs and _SECRET_NAME.search(name.lower()) else ""
        return {key: masked(item, f"{inherited}{key}", in_kwargs) for key, item in value.items()}
    if isinstance(value, list):  # in a command line, a flag names the item after it
        flags = [str(before) if str(before).startswith("--") else name for before in [name, *value]]
        return [masked(item, flag, in_kwargs) for item, flag in zip(value, flags, strict=False)]
    if isinstance(value, str) and in_kwargs:
        return MASK if _is_secret(name.rpartition(".")[2], value) else _SECRET_IN_TEXT.sub(MASK, value)
    return value


def expanded(value: Any, name: str = "kwargs") -> Any:
    """The value that a user's code gets, with each `${VARIABLE}` read from the environment."""
    if type(value) is dict:
        return {key: expanded(item, str(key)) for key, item in value.items()}
    if type(value) is list:
        return [expanded(item, name) for item in value]
    if type(value) is not str:
        return value
    if MASK in value:
        raise UserError(f"{name} was masked in the run's config.yaml. Give it again, best as ${{VARIABLE}}.")
    for variable in _VARIABLE.findall(value):
        if variable not in os.environ and (value == f"${{{variable}}}" or _is_secret(name, "Any-1")):
            raise UserError(f"{name} needs the environment variable {variable}, which is not set")
    result = _VARIABLE.sub(lambda match: os.environ.get(match[1], match[0]), value)
    _in_use.update([result] if _is_secret(name, result) else _SECRET_IN_TEXT.findall(result))
    return result


def redacted(text: str) -> str:
    """An error may quote a secret, and errors are written to the run folder and shown to the model."""
    for secret in _in_use:
        text = text.replace(secret, MASK) if len(secret) > 3 else text
    return text
