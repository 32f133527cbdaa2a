"""OpenAI's logs and fine-tuning files: older function calls, and the items of its Responses API."""

from typing import Any

from tapetum.chat.messages import Message
from tapetum.interop.cells import present, without

_PART_KINDS = {"input_text": "text", "output_text": "text", "input_image": "image"}


def turns(turn: Message) -> list[Message]:
    kind = turn.get("type")
    rest = without(turn, "type", "id", "call_id", "status")
    if kind == "function_call":
        call = present({"id": turn.get("call_id"), "function": rest})
        return [{"role": "assistant", "tool_calls": [call]}]
    if kind == "function_call_output":
        result = {"role": "tool", "tool_call_id": turn.get("call_id"), "content": _content(turn.get("output"))}
        return [without(rest, "output") | result]
    if kind == "reasoning":
        parts = [part for key in ("content", "summary") if isinstance(turn.get(key), list) for part in turn[key]]
        thought = "\n".join(str(part.get("text")) for part in parts if isinstance(part, dict))
        return [without(rest, "content", "summary", "encrypted_content") | {"role": "assistant", "reasoning": thought}]
    if kind == "message":
        turn = without(turn, "type")
    if "function_call" in turn and not turn.get("tool_calls"):
        turn = without(turn, "function_call") | {"tool_calls": [turn["function_call"]]}
    if turn.get("refusal") and not turn.get("content"):
        turn = without(turn, "refusal") | {"content": turn["refusal"]}
    return [{**turn, "content": _content(turn["content"])} if "content" in turn else turn]


def _content(content: Any) -> Any:
    return list(map(_part, content)) if isinstance(content, list) else content


def _part(part: Any) -> Any:
    if not isinstance(part, dict) or not isinstance(part.get("type"), str):
        return part
    if part["type"] == "refusal":
        return without(part, "refusal") | {"type": "text", "text": part.get("refusal")}
    return {**part, "type": _PART_KINDS.get(part["type"], part["type"])}
