"""Tool calls in a reply, in each family's syntax. One that cannot be read whole is a fault."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tapetum.chat.arguments import Untyped
from tapetum.chat.formats import GEMMA, MISTRAL, QWEN, Marks
from tapetum.errors import brief

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*?)</function>\s*", re.S)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?((?:(?!<parameter=).)*?)\n?</parameter>\s*", re.S)
_ARGUMENT = re.compile(r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>((?:(?!<arg_key>).)*?)</arg_value>\s*", re.S)
_BARE_JSON = re.compile(r'(?:<\|python_tag\|>)?\s*(\{\s*"name"\s*:.*"parameters"\s*:.*\})', re.S)  # Llama's


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    fault: str | None = None  # why it cannot be made


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a name appears twice")
    return found


def _loads(text: str) -> Any:
    return json.loads(text, strict=False, object_pairs_hook=_unique)


def _all_of(pattern: re.Pattern[str], text: str) -> list[tuple[str, str]]:
    """Its matches, which must leave nothing over."""
    found = []
    place = 0
    while match := pattern.match(text, place):
        found.append((match[1].strip(), match[2]))
        place = match.end()
    if text[place:].strip():
        raise ValueError("a part is left over")
    return found


def _call(name: Any, arguments: Any) -> Call:
    arguments = _loads(arguments) if isinstance(arguments, str) and arguments else arguments or {}
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("it needs a name and arguments")
    return Call(name, arguments)


def _from_json(text: str) -> list[Call]:
    value = _loads(text)
    calls = []
    for one in value if isinstance(value, list) and value else [value]:
        rest = [key for key in one if key not in ("name", "id", "type")]
        if rest not in ([], ["arguments"], ["parameters"]):
            raise ValueError("it has other keys")
        calls.append(_call(one["name"], one[rest[0]] if rest else {}))
    return calls


def _from_tags(name: str, pattern: re.Pattern[str], text: str) -> Call:
    return Call(name, _unique([(key, Untyped(value)) for key, value in _all_of(pattern, text)]))


def _qwen(text: str) -> list[Call]:
    if text.lstrip().startswith("<function="):
        return [_from_tags(name, _PARAMETER, inside) for name, inside in _all_of(_FUNCTION, text)]
    return _from_json(text)


def _glm(text: str) -> list[Call]:
    name, mark, rest = text.partition("<arg_key>")
    return [_from_tags(name.strip(), _ARGUMENT, mark + rest)]


def _gemma(text: str) -> list[Call]:
    """JSON whose keys are bare, and whose strings lie between two marks without any escapes."""
    name, brace, rest = text.strip().removeprefix("call:").partition("{")
    pieces = (brace + rest).split(GEMMA.other_marks[0])
    if len(pieces) % 2 == 0:
        raise ValueError("a string is not closed")
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = (re.sub(r'([{,]\s*)([^{}\[\],:"]+?)\s*:', r'\1"\2":', piece) for piece in pieces[::2])
    return [_call(name.strip(), _loads("".join(pieces)))]


def _mistral(text: str) -> list[Call]:
    named = re.fullmatch(r"\s*([\w.-]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", text, re.S)
    return [_call(named[1], _loads(named[2]))] if named else _from_json(text)


def _between(marks: Marks) -> str:
    """The closing mark may be missing, as after a stop string."""
    opening, closing = map(re.escape, marks)
    return rf"{opening}(.*?)(?:{closing or '(?!)'}|(?={opening})|\Z)"


_SYNTAXES: dict[str, Callable[[str], list[Call]]] = {
    # Only its closing mark shows that one of GLM's has all its arguments.
    r"<tool_call>(\s*[\w.-]+\s*(?:<arg_key>(?:(?!<tool_call>).)*?)?)</tool_call>": _glm,
    _between(QWEN.call): _qwen,
    _between(GEMMA.call): _gemma,
    _between(MISTRAL.call): _mistral,
    r"(<function=.*?(?:</function>|\Z))(?:\s*</tool_call>)?": _qwen,
    f"({re.escape(QWEN.call[1])}|{re.escape(GEMMA.call[1])})": _from_json,  # the end of a call that never began
}
_ANY_CALL = re.compile("|".join(_SYNTAXES), re.S)


def _read(syntax: Callable[[str], list[Call]], text: str) -> list[Call]:
    try:
        return syntax(text)
    except (ValueError, TypeError, LookupError, RecursionError):
        return [
            Call("", {}, f"cannot read this tool call, which needs a name and arguments: {brief(text.strip(), 80)}")
        ]


def read_calls(text: str) -> tuple[str, list[Call]]:
    """Gives the text without its calls, and the calls."""
    if bare := _BARE_JSON.fullmatch(text.strip()):
        return "", _read(_from_json, bare[1])
    calls = []
    for match in _ANY_CALL.finditer(text):
        number = match.lastindex or 1
        calls += _read(list(_SYNTAXES.values())[number - 1], match[number])
    return _ANY_CALL.sub("", text), calls


def read_with_template(text: str, response_template: dict[str, Any]) -> tuple[str, list[Call]]:
    """For a syntax that only the checkpoint's own response template describes."""
    from transformers.utils.chat_parsing import parse_response

    parsed: dict[str, Any] = {"content": text}

    def read(text: str) -> list[Call]:
        parsed.update({"content": "", **parse_response(text, response_template, prefix="")})
        functions = [call["function"] for call in parsed.get("tool_calls", ())]
        return [_call(function["name"], function.get("arguments")) for function in functions]

    calls = _read(read, text)
    return parsed["content"] if calls else text, calls
