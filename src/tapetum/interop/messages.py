"""Stored conversations into our messages. Every key is used, is known to be harmless, or is refused by name."""

import re
from collections.abc import Collection
from itertools import groupby
from typing import Any

from tapetum.chat.messages import Message, joined_reply, text_of, text_part
from tapetum.chat.thoughts import leading_thought
from tapetum.errors import RowError, as_text, brief
from tapetum.interop import anthropic, gemini, llama_factory, openai, swift
from tapetum.interop.cells import from_json, parse_list, present, without, without_nulls
from tapetum.interop.media import as_list

# Each reader leaves alone what is not its own, and gives turns in OpenAI's chat form.
_READERS = (swift.turns, llama_factory.turns, gemini.turns, openai.turns, anthropic.turns)
_ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "bot": "assistant", "model": "assistant",
    "tool": "tool", "observation": "tool", "tool_response": "tool", "function": "tool", "function_response": "tool",
    "ipython": "tool",
}  # fmt: skip
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_FLAGS = ("loss", "weight", "train", "trainable", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
# What logs and annotation tools keep beside a message or a part. No trainer shows it to the model.
_HARMLESS = {
    "id", "status", "annotations", "citations", "logprobs", "cache_control", "signature", "metadata", "source",
    "timestamp", "created_at", "model", "usage", "finish_reason", "stop_reason", "stop_sequence", "language",
    "mime_type", "index",
}  # fmt: skip
_SPELLS_MESSAGES = re.compile(r"\s*\[\s*\{\s*(['\"])(role|from|content|value)\1\s*:")
_PART_KEYS = {"type", "text", "image", "video", "image_url", "video_url", "toolUse", "toolResult"}
_PART_KINDS = {"text", "image", "video", "image_url", "video_url", "thinking", "reasoning"}


def read_turns(prompt: Any) -> str | list[Message]:
    """Text stays text. Anything else becomes messages with `role` and `content`, which is how rewards see them."""
    if isinstance(prompt, str) and _SPELLS_MESSAGES.match(prompt):
        text = prompt
        if (prompt := parse_list(text.strip())) is None:
            raise RowError(f"the prompt starts like a list of messages, but is not valid JSON: {brief(text)}")
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, list) or not all(isinstance(turn, dict) for turn in prompt):
        raise RowError(f"a prompt must be text or a list of messages, not {brief(prompt)}")
    turns = prompt
    for reader in _READERS:
        turns = [read for turn in turns for read in reader(present(turn))]
    if odd := next((turn or {"": 0} for turn in turns if not isinstance(turn.get("role"), str)), None):
        raise RowError(f"a message needs a role and content, and this has the keys {brief(list(odd))}")
    return [{"content": "", **present(turn), "role": _ROLES.get(turn["role"].lower(), turn["role"])} for turn in turns]


def spells_turns(cell: Any) -> bool:
    if isinstance(cell, list):
        kinds = ("message", "reasoning", "function_call")
        return all(
            isinstance(one, dict) and (one.keys() & {"role", "from"} or one.get("type") in kinds) for one in cell
        )
    return isinstance(cell, str) and bool(re.match(r"""\s*\[\s*\{\s*['"](role|from)['"]""", cell))


def chat_messages(turns: str | list[Message], ignored: Collection[str] = ()) -> list[Message]:
    """As a chat template takes them, each content a list of parts. A media part has its `cell`, or None."""
    read = [
        _message(turn, ignored) for turn in ([{"role": "user", "content": turns}] if isinstance(turns, str) else turns)
    ]
    messages: list[Message] = []
    for role, run in groupby(read, lambda message: message["role"]):
        if role == "assistant":
            messages.append(joined_reply(list(run)))
        else:
            messages += _in_order_of_calls(list(run), messages[-1].get("tool_calls", []) if messages else [])
    return messages


def _in_order_of_calls(results: list[Message], calls: list[dict[str, Any]]) -> list[Message]:
    """Most templates show no ids, so only its place tells whose result one is."""
    ids = [call.get("id") for call in calls]
    if all(ids) and all(result.get("tool_call_id") in ids for result in results):
        return sorted(results, key=lambda result: ids.index(result["tool_call_id"]))
    return results


def _refuse_others(fields: dict[str, Any], what: str, ignored: Collection[str]) -> None:
    for key, value in fields.items():
        if key not in _HARMLESS and key not in ignored and value not in (None, "", [], {}):
            name = brief(str(key), 60)
            raise RowError(f"{what} has the key {name}, which would be lost. If that is meant, set data.ignore={name}")


def _message(stored: Message, ignored: Collection[str]) -> Message:
    turn = without(stored, *ignored)
    role = stored["role"]
    known = ["role", "content", "name", "tool_call_id", "images", "videos", *_FLAGS]
    _refuse_others(without(turn, *known, *(*_THOUGHTS, "tool_calls") * (role == "assistant")), "a message", ignored)
    parts = [{"type": kind, "cell": cell} for kind in ("image", "video") for cell in as_list(turn.get(f"{kind}s"))]
    calls = _tool_calls(turn.get("tool_calls"), ignored)
    if turn.get("content") != "" or not (calls or parts):
        parts += _content(turn.get("content", ""), role, ignored)
    thoughts = [turn[key] for key in _THOUGHTS if turn.get(key)]
    if written := [part["thinking"] for part in parts if part["type"] == "thinking"]:
        thoughts.append("\n".join(written))
    message = {"role": role, "content": [part for part in parts if part["type"] != "thinking"]}
    message |= {key: turn[key] for key in ("name", "tool_call_id") if isinstance(turn.get(key), str)}
    message |= {"tool_calls": calls} if calls else {}
    message |= {} if _is_trained(turn, role) else {"loss": False}
    return message | _thought(thoughts, message)


def _thought(given: list[Any], message: Message) -> dict[str, str]:
    """Logs often have one thought in several places. It is kept once."""
    if not given:
        return {}
    if message["role"] != "assistant" or not all(isinstance(thought, str) for thought in given):
        raise RowError(f"a thought must be text in an assistant's message, and this is {brief(given[0])}")
    inline = (leading_thought(text_of(message)) or [""])[0]
    if len({thought.strip() for thought in [*given, inline]} - {""}) > 1:
        raise RowError("a reply has two thoughts that differ. Leave out one's key with data.ignore")
    if not inline and (empty := leading_thought(text_of(message))):
        message["content"] = [text_part(empty[1])]
    return {} if inline else {"reasoning_content": given[0]}


def _is_trained(turn: Message, role: str) -> bool:
    trained = True
    for key in _FLAGS:
        flag = {"true": 1, "1": 1, "1.0": 1, "false": 0, "0": 0, "0.0": 0}.get(str(turn.get(key)).lower())
        # ms-swift and OpenAI read `loss` and `weight` on replies alone. The others would train on a question too.
        if key in turn and (flag is None if role == "assistant" else flag != 0 and key not in ("loss", "weight")):
            raise RowError(
                f"a message of the role {brief(role)} has {key}={brief(turn[key])}. Only a reply is trained on, with "
                f"the weight 0 or 1. To leave the key out, set data.ignore={key}"
            )
        trained = trained and flag != 0
    return trained or role != "assistant"


def _is_part(item: Any) -> bool:
    """As against a reply or a result that is a JSON value."""
    if not isinstance(item, dict):
        return isinstance(item, str)
    return str(item.get("type")) in _PART_KINDS or bool(present(item) and present(item).keys() <= _PART_KEYS)


def _content(content: Any, role: str, ignored: Collection[str]) -> list[dict[str, Any]]:
    items = content if isinstance(content, list) else [content]
    is_typed = (
        isinstance(content, list) and role != "tool" and any(isinstance(one, dict) and "type" in one for one in items)
    )
    if role in ("assistant", "tool") and items and not is_typed and not any(map(_is_part, items)):
        return [text_part(as_text(content))]
    return [_part({"text": item} if isinstance(item, str) else item, ignored) for item in items]


def _part(stored: Any, ignored: Collection[str]) -> dict[str, Any]:
    if not isinstance(stored, dict):
        raise RowError(f"a message's content must be text or a list of parts, not {type(stored).__name__}")
    part = without(present(stored), *ignored)
    implied = next((kind for kind in ("image", "video") if kind in part or f"{kind}_url" in part), "text")
    kind = str(part.pop("type", None) or implied).removesuffix("_url")
    if kind in ("image", "video"):
        keys = (kind, f"{kind}_url", "url", "path", "bytes", "base64")
        cell = next((part[key] for key in keys if key in part), None)
        if part.get("text"):
            raise RowError(f"a part of type {kind} has the key text, which would be lost. Give it a part of its own")
        number = str(part["index"] + 1) if type(part.get("index")) is int and cell is None else ""
        return {"type": kind, "cell": cell, "options": without(part, *keys, "text", *_HARMLESS), "number": number}
    key = next((key for key in (kind, "text", "content") if isinstance(part.get(key), str)), None)
    if kind not in ("text", "thinking", "reasoning") or key is None:
        raise RowError(
            f"a message has a part of type {brief(kind)} with the keys {brief(list(part))}, which cannot be used"
        )
    _refuse_others(without(part, key), f"a part of type {kind}", ignored)
    return text_part(part[key]) if kind == "text" else {"type": "thinking", "thinking": part[key]}


def _tool_calls(stored: Any, ignored: Collection[str]) -> list[dict[str, Any]]:
    calls = from_json(stored, "a tool call") if stored else []
    result = []
    for item in calls if isinstance(calls, list) else [calls]:
        call = from_json(item, "a tool call") if isinstance(item, str) else item
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RowError(f"a tool call needs a function's name, and this is {brief(call)}")
        key = "arguments" if "arguments" in function else "parameters"
        for fields in (call, function):
            _refuse_others(without(fields, "type", "function", "name", key), "a tool call", ignored)
        arguments = from_json(function.get(key) or {}, "a tool call's arguments")
        if not isinstance(arguments, dict):
            raise RowError(f"a tool call's arguments must be a JSON object, and these are {brief(arguments)}")
        own = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
        result.append({**own, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return result


def tool_schemas(cell: Any) -> list[dict[str, Any]]:
    """A `tools` column may be about something else, such as hammers. Then there are none."""
    if isinstance(cell, str):
        cell = parse_list(cell) or parse_list(f"[{cell}]") or []
    stored = [
        (parse_list(f"[{one}]") or [one])[0] if isinstance(one, str) else one for one in as_list(without_nulls(cell))
    ]
    tools = [tool for one in stored for tool in (gemini.tools(one) if isinstance(one, dict) else [one])]
    signs = {"function", "parameters", "input_schema", "description"}
    if not any(isinstance(tool, dict) and (tool.keys() & signs or "type" in tool) for tool in tools):
        return []
    schemas = []
    for tool in tools:
        function = tool.get("function") or without(anthropic.tool(tool), "type") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RowError(f"a tool must be a function with a name, and this is {brief(tool)}. See data.ignore")
        schemas.append(tool if "function" in tool else {"type": "function", "function": function})
    return schemas
