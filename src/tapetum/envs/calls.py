"""Tool calls in a model's text: JSON inside <tool_call>, Qwen3.5's <function=...>, or Llama's bare JSON."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tapetum.errors import brief

_BLOCK = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.S)
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.S)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.S)
_BARE = re.compile(r'(?:<\|python_tag\|>)?\s*(\{\s*"name"\s*:.*"parameters"\s*:.*\})', re.S)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    fault: str | None = None  # why it could not be read


def parse_calls(text: str, thinking: bool, schemas: Mapping[str, dict[str, Any]]) -> tuple[str, list[Call]]:
    """The text without its calls, and the calls. Those in a thought are drafts; the prompt may be `thinking`."""
    thought, closed, spoken = text.rpartition("</think>")
    if thinking and not closed:
        return text, []
    spoken, opened, draft = spoken.partition("<think>")
    if bare := _BARE.fullmatch(spoken.strip()):
        return thought + closed, [_from_json(bare[1])]
    calls = []
    for block in _BLOCK.findall(spoken):
        function = _FUNCTION.fullmatch(block.strip())
        calls.append(_from_json(block) if function is None else _from_tags(function, schemas))
    return (thought + closed + _BLOCK.sub("", spoken) + opened + draft).strip() if calls else text, calls


def _from_json(text: str) -> Call:
    try:
        value = json.loads(text, strict=False)
        arguments = value.get("arguments", value.get("parameters")) or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(value["name"], str) and isinstance(arguments, dict):
            return Call(value["name"], arguments)
    except (ValueError, AttributeError, KeyError, RecursionError):
        pass
    return Call("", {}, f"cannot read this tool call, which needs a name and arguments: {brief(text.strip(), 80)}")


def _from_tags(function: re.Match[str], schemas: Mapping[str, dict[str, Any]]) -> Call:
    """Values come without types, so the schema says which are text."""
    name = function[1].strip()
    parameters = schemas.get(name, {}).get("parameters", {})
    arguments = {}
    for key, text in _PARAMETER.findall(function[2]):
        arguments[key] = text
        if not _takes_text(parameters.get("properties", {}).get(key, {}), parameters.get("$defs", {})):
            spelled = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
            with suppress(ValueError, RecursionError):
                arguments[key] = json.loads(spelled)
    return Call(name, arguments)


def _takes_text(schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> bool:
    """pydantic writes an optional value as a choice, and an enum as a reference."""
    choices = [
        definitions.get(choice.get("$ref", "").rpartition("/")[2], choice) for choice in schema.get("anyOf", [schema])
    ]
    return any("string" in choice.get("type", "") for choice in choices)
