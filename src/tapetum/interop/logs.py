"""A provider's whole request or reply in one cell, as logs, batch files and OpenAI's preference files have them."""

from typing import Any

from tapetum.errors import RowError


def request_column(values: dict[str, Any]) -> str | None:
    for name in ("request", "body", "input"):
        cell = values.get(name)
        if isinstance(cell, dict) and any(cell.get(key) for key in ("messages", "contents", "input")):
            return name
    return None


def unwrapped_reply(cell: Any) -> Any:
    """The messages of a chat completion, a response or Gemini's answer. Any other cell stays as it is."""
    body = cell.get("body") or cell if isinstance(cell, dict) else None
    if not isinstance(body, dict):
        return cell
    if body.get("object") == "response" and isinstance(body.get("output"), list):
        return body["output"]
    for several, key in (("choices", "message"), ("candidates", "content")):
        listed = body.get(several)
        messages = [one.get(key) for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
        if messages and all(isinstance(one, dict) and "role" in one for one in messages):
            if len(messages) > 1:
                raise RowError(f"its reply has {len(messages)} {several}, and only one can be learnt")
            return messages
    return cell
