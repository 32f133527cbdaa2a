"""LLaMA-Factory's rows: Alpaca's columns, ShareGPT's and LLaVA's turns, and parts with a `value`."""

import re
from typing import Any

from tapetum.chat.messages import Message
from tapetum.chat.thoughts import leading_thought
from tapetum.errors import RowError
from tapetum.interop.cells import Columns, parse_list, present, without

_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.S)


def with_input(instruction: str, row: Columns) -> str:
    """Dolly calls it `context`."""
    name = row.first(name for name in ("input", "context") if row.get(name) != "")
    if name is not None and not isinstance(row.get(name), str | int | float):
        raise RowError(f"{name} must be text, which follows the instruction")
    return "\n".join(filter(None, [instruction, "" if name is None else str(row.take("prompt", name))]))


def history(row: Columns, required: bool) -> list[Message]:
    """Earlier turns, as pairs. Unless they are `required` to be that, the column may be about something else."""
    pairs = row.get("history") or []
    pairs = parse_list(pairs) if isinstance(pairs, str) else pairs
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        if required:
            raise RowError("history must be a list of [query, response] pairs")
        return []
    row.take("history", "history")
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def turns(turn: Message) -> list[Message]:
    if "from" in turn and "role" not in turn:
        turn = without(turn, "from") | {"role": turn["from"]}
    if "value" in turn and "content" not in turn:
        turn = without(turn, "value") | {"content": turn["value"]}
    if turn.get("role") in ("function_call", "tool_call"):
        return [{**turn, "role": "assistant", **_calling(turn.get("content"))}]
    if not isinstance(turn.get("content"), list):
        return [turn]
    parts = list(map(_part, turn["content"]))
    calls = [part for part in parts if isinstance(part, dict) and part.get("type") == "tool_call"]
    more = {"tool_calls": [part.get("tool_call") if len(part) == 2 else part for part in calls]} if calls else {}
    return [{**turn, "content": [part for part in parts if not any(part is call for call in calls)], **more}]


def _calling(content: Any) -> dict[str, Any]:
    """The call's JSON may follow a thought, or stand in tags after any text."""
    if not isinstance(content, str):
        return {"content": "", "tool_calls": content}
    if calls := _CALL.findall(content):
        return {"content": _CALL.sub("", content).rstrip(), "tool_calls": calls}
    rest = parts[1] if not content.lstrip().startswith(("{", "[")) and (parts := leading_thought(content)) else content
    return {"content": content.removesuffix(rest), "tool_calls": rest}


def _part(part: Any) -> Any:
    if not isinstance(part, dict) or part.get("value") is None or not isinstance(part.get("type"), str):
        return part
    return without(present(part), "value") | {part["type"]: part["value"]}
