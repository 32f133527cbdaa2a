"""Gemini's contents, as its API and Vertex AI's tuning files have them. Keys may be in either spelling."""

import re
from typing import Any

from tapetum.chat.messages import Message
from tapetum.errors import RowError, brief
from tapetum.interop.cells import present, without


def _snake_case(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise RowError(f"a message's parts must be objects, and this is {brief(fields)}")
    return {re.sub("(?<=[a-z])[A-Z]", r"_\g<0>", str(key)).lower(): value for key, value in present(fields).items()}


def turns(turn: Message) -> list[Message]:
    if not isinstance(turn.get("parts"), list) or "content" in turn:
        return [turn]
    content, calls, results = [], [], []
    for stored in turn["parts"]:
        part = without(_snake_case({"text": stored} if isinstance(stored, str) else stored), "thought_signature")
        if part.keys() == {"function_call"}:
            call = _snake_case(part["function_call"])
            function = without(call, "id", "args") | {"arguments": call.get("args")}
            calls.append(present({"id": call.get("id"), "function": function}))
        elif part.keys() == {"function_response"}:
            result = _snake_case(part["function_response"])
            own = {"role": "tool", "tool_call_id": result.get("id"), "content": result.get("response")}
            results.append(without(result, "id", "response") | own)
        else:
            content.append(_part(part))
    rest = without(turn, "parts")
    if results and not content and not calls:
        return [rest | result for result in results]
    return [*results, {"role": "user", **rest, "content": content, **({"tool_calls": calls} if calls else {})}]


def _part(part: dict[str, Any]) -> dict[str, Any]:
    if (key := next((key for key in ("inline_data", "file_data") if key in part), None)) is None:
        return without(part, "thought") | {"type": "thinking" if part.get("thought") else "text"}
    media = _snake_case(part[key])
    mime = str(media.get("mime_type", "image/"))
    url = media.get("file_uri") or f"data:{mime};base64,{media.get('data')}"
    kind = "image" if mime == "application/pdf" else mime.partition("/")[0]
    return without(part, key) | without(media, "mime_type", "file_uri", "data") | {"type": kind, kind: url}


def tools(schema: dict[str, Any]) -> list[Any]:
    declared = schema.get("functionDeclarations") or schema.get("function_declarations")
    rest = without(schema, "functionDeclarations", "function_declarations")  # such as a search that Google runs
    return [*declared, *([rest] if rest else [])] if isinstance(declared, list) else [schema]
