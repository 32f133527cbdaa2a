"""A prompt cell into chat messages: text, OpenAI's messages, or LLaVA's and ShareGPT's conversations."""

import json
import re
from typing import Any

from tapetum.data.cells import parse_list, without_nulls
from tapetum.errors import RowError, brief

Message = dict[str, Any]
_ROLES = {
    "human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant",
    "observation": "tool", "tool_response": "tool", "function": "tool",
}  # fmt: skip
_CALLING_ROLES = ("function_call", "tool_call")  # LLaMA-Factory's and ms-swift's
_KEPT = ("name", "tool_call_id", "reasoning_content")
_TRAINING_FLAGS = ("loss", "weight", "train")  # ms-swift's, OpenAI's and axolotl's
_SPELLS_MESSAGES = re.compile(r"\s*\[\s*\{\s*(['\"])(role|from|content|value)\1\s*:")
_PART_KINDS = {"input_text": "text", "output_text": "text", "input_image": "image"}


def read_turns(prompt: Any) -> str | list[Message]:
    """Text stays text. Anything else becomes messages with `role` and `content`, which is how rewards see them."""
    if isinstance(prompt, str) and _SPELLS_MESSAGES.match(prompt):
        text = prompt
        if (prompt := parse_list(text.strip())) is None:
            raise RowError(f"the prompt starts like a list of messages, but is not valid JSON: {brief(text)}")
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, list):
        raise RowError(f"a prompt must be text or a list of messages, not {brief(prompt)}")
    return list(map(_turn, prompt))


def _turn(turn: Any) -> Message:
    if isinstance(turn, dict) and turn.get("role") is None and "from" in turn:
        turn = {**turn, "role": turn["from"], "content": turn.get("value")}
    if not isinstance(turn, dict) or not isinstance(turn.get("role"), str):
        raise RowError("a prompt must be text, or a list of messages that each have a role and content")
    role = turn["role"].lower() if turn["role"].lower() in ("user", "assistant", "system", "tool") else turn["role"]
    if role in _CALLING_ROLES:
        return {"role": "assistant", "content": "", "tool_calls": turn.get("content")}
    return {**turn, "role": _ROLES.get(role.lower(), role)}


def chat_messages(turns: str | list[Message]) -> list[Message]:
    """As a chat template takes them, each content a list of parts. A media part has its `cell`, or None."""
    messages: list[Message] = []
    for turn in [{"role": "user", "content": turns}] if isinstance(turns, str) else turns:
        calls = _tool_calls(turn.get("tool_calls"))
        content = [] if calls and not turn.get("content") else content_parts(turn.get("content"))
        if calls and not content and messages and messages[-1]["role"] == "assistant":  # a call as a turn of its own
            messages[-1].setdefault("tool_calls", []).extend(calls)
            continue
        kept = {key: turn[key] for key in _KEPT if isinstance(turn.get(key), str)}
        messages.append({"role": turn["role"], "content": content, **kept, **({"tool_calls": calls} if calls else {})})
        if any(str(turn.get(key)).lower() in ("false", "0", "0.0") for key in _TRAINING_FLAGS):
            messages[-1]["loss"] = False
    return messages


def content_parts(content: Any) -> list[dict[str, Any]]:
    parts = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, str):
            part = {"text": part}
        if not isinstance(part, dict):
            raise RowError(f"a message's content must be text or a list of parts, not {type(part).__name__}")
        part = {key: value for key, value in part.items() if value is not None}
        implied = next((kind for kind in ("image", "video") if kind in part or f"{kind}_url" in part), "text")
        kind = str(part.get("type") or implied).removesuffix("_url")
        kind = _PART_KINDS.get(kind, kind)
        if kind == "text" and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": part["text"]})
        elif kind in ("image", "video"):
            keys = (kind, f"{kind}_url", "url", "path", "bytes", "base64")
            cell = next((part[key] for key in keys if key in part), None)
            options = {key: value for key, value in part.items() if key not in (*keys, "type", "text")}
            parts.append({"type": kind, "cell": cell, "options": options})
        else:
            raise RowError(
                f"a message has a part of type {brief(kind)} with the keys {brief(list(part))}, which cannot be used"
            )
    return parts


def _from_json(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else without_nulls(value)
    except ValueError:
        raise RowError(f"{what} must be JSON, and this is {brief(value)}") from None


def _tool_calls(stored: Any) -> list[dict[str, Any]]:
    calls = _from_json(stored, "a tool call") if stored else []
    result = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RowError(f"a tool call needs a function's name, and this is {brief(call)}")
        arguments = _from_json(function.get("arguments") or {}, "a tool call's arguments")
        result.append({**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return result


def tool_schemas(cell: Any) -> list[dict[str, Any]]:
    """A `tools` column may be about something else, such as hammers. Then it is left alone."""
    tools = parse_list(cell) if isinstance(cell, str) else without_nulls(cell)
    if not isinstance(tools, list):
        return []
    tools = [(parse_list(f"[{tool}]") or [None])[0] if isinstance(tool, str) else tool for tool in tools]
    if not all(isinstance(tool, dict) and tool.keys() & {"function", "parameters"} for tool in tools):
        return []
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def text_of(message: Message) -> str:
    return "".join(part["text"] for part in message["content"] if part["type"] == "text")
