"""Messages as chat templates take them: a role, and a list of parts."""

from typing import Any

Message = dict[str, Any]


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def text_of(message: Message) -> str:
    return "".join(part["text"] for part in message["content"] if part["type"] == "text")


def has_media(message: Message) -> bool:
    return any(part["type"] != "text" for part in message["content"])


def joined_reply(pieces: list[Message]) -> Message:
    """Assistant messages in a row are one turn. Where only some are trained on, it keeps them as its `pieces`."""
    reply = {**pieces[0], "content": [part for piece in pieces for part in piece["content"]]}
    if len(reply["content"]) > 1 and not has_media(reply):
        reply["content"] = [text_part(text_of(reply))]
    if calls := [call for piece in pieces for call in piece.get("tool_calls", ())]:
        reply["tool_calls"] = calls
    if thoughts := [piece["reasoning_content"] for piece in pieces if "reasoning_content" in piece]:
        reply["reasoning_content"] = "\n".join(thoughts)
    if len({piece.get("loss", True) for piece in pieces}) > 1:
        reply |= {"loss": True, "pieces": pieces}
    return reply
