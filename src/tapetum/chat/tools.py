"""Tools, calls and results in messages, made fit for a template."""

import json
import re
from typing import Any

from tapetum.chat.messages import Message, text_of, text_part

_TOOL_PROMPT = """You can call these functions:
<tools>
{}
</tools>

To call one, write its name and its arguments as JSON, like this:
<tool_call>
{{"name": "NAME", "arguments": {{"KEY": "VALUE"}}}}
</tool_call>"""


def disarmed(text: str, marks: re.Pattern[str]) -> str:
    """A zero-width space keeps each of the marks from acting as one."""
    return marks.sub(lambda mark: f"{mark[0][0]}\N{ZERO WIDTH SPACE}{mark[0][1:]}", text)


def with_safe_results(messages: list[Message], marks: re.Pattern[str]) -> list[Message]:
    """A tool's result cannot close its own tag."""

    def safe(message: Message) -> Message:
        parts = with_joined_texts(message["content"])
        return {**message, "content": [text_part(disarmed(p["text"], marks)) if "text" in p else p for p in parts]}

    return [safe(message) if message["role"] == "tool" else message for message in messages]


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Gemma's template finds a result's function by its id, and Mistral's insists on nine characters."""
    result = []
    unanswered: list[dict[str, Any]] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = [{**call, "id": call.get("id") or f"call{place:05}"} for place, call in enumerate(calls)]
            message = {**message, "tool_calls": list(unanswered)}
        elif message["role"] == "tool":
            call = unanswered.pop(0) if unanswered else {"id": "call00000"}
            message = {"tool_call_id": call["id"], **message}
        result.append(message)
    return result


def with_results_as_user_turns(messages: list[Message]) -> list[Message]:
    result: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message["role"] != "tool":
            result.append(message)
            continue
        content = [text_part("<tool_response>\n"), *message["content"], text_part("\n</tool_response>")]
        if before is not None and before["role"] == "tool":
            content = [*result.pop()["content"], text_part("\n"), *content]
        result.append({"role": "user", "content": with_joined_texts(content)})
    return result


def with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """In the format that Qwen's models learn, for a template that has none."""
    result: list[Message] = []
    for message in with_results_as_user_turns(messages):
        content = list(message["content"])
        for call in message.get("tool_calls", ()):
            written = json.dumps(call["function"], ensure_ascii=False, default=str)
            content.append(text_part(("\n" if content else "") + f"<tool_call>\n{written}\n</tool_call>"))
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        result.append(rest | {"content": with_joined_texts(content)} if "tool_calls" in message else message)
    listing = _TOOL_PROMPT.format("\n".join(json.dumps(tool, ensure_ascii=False, default=str) for tool in tools))
    return with_instruction(result, listing) if tools else result


def with_instruction(messages: list[Message], text: str) -> list[Message]:
    """At the end of the system message."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": []}, *messages]
    system, *rest = messages
    others = [part for part in system["content"] if part["type"] != "text"]
    text = f"{text_of(system)}\n\n{text}" if system["content"] else text
    return [{**system, "content": [*others, text_part(text)]}, *rest]


def with_joined_texts(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Some templates trim each part, or put a line break before it."""
    joined: list[dict[str, Any]] = []
    for part in parts:
        if joined and part["type"] == joined[-1]["type"] == "text":
            part = text_part(joined.pop()["text"] + part["text"])
        joined.append(part)
    return joined
