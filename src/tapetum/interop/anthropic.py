"""Anthropic's messages, whose calls, results and images are blocks of the content."""

from typing import Any

from tapetum.chat.messages import Message
from tapetum.interop.cells import present, without


def turns(turn: Message) -> list[Message]:
    if not isinstance(turn.get("content"), list):
        return [turn]
    parts, calls, results = [], [], []
    for block in turn["content"]:
        kind = block.get("type") if isinstance(block, dict) else None
        if kind == "tool_use":
            function = without(present(block), "type", "id", "input", "cache_control", "caller")
            calls.append(present({"id": block.get("id"), "function": function | {"arguments": block.get("input")}}))
        elif kind == "tool_result":
            rest = without(present(block), "type", "tool_use_id", "is_error", "cache_control")
            results += turns({"content": "", **rest, "role": "tool", "tool_call_id": block.get("tool_use_id")})
        elif kind != "redacted_thinking":
            parts.append(_image(block) if kind == "image" else block)
    if results and not parts and not calls:
        return [without(turn, "role", "content") | result for result in results]
    return [*results, {**turn, "content": parts, **({"tool_calls": calls} if calls else {})}]


def _image(block: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(source := block.get("source"), dict):
        return block
    url = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
    return without(block, "source") | without(source, "type", "url", "media_type", "data") | {"image": url}


def tool(schema: dict[str, Any]) -> dict[str, Any]:
    if "input_schema" not in schema:
        return schema
    return without(schema, "input_schema", "cache_control", "type") | {"parameters": schema["input_schema"]}
