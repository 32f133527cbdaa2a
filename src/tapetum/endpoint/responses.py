"""OpenAI's Responses API, which its Agents SDK and Pydantic AI use: a chat in another spelling. Nothing is stored."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

from tapetum.endpoint.drafts import Draft, streamed
from tapetum.endpoint.requests import Chat, Refusal, read_chat, validated
from tapetum.interop.cells import present

_OF_CHATS_ALONE = ("messages", "n", "logprobs")


class _Text(BaseModel):
    format: dict[str, Any] | None = None


class _Reasoning(BaseModel):
    effort: str | None = None


class _Parameters(BaseModel):
    """Those that a chat spells otherwise."""

    model_config = ConfigDict(extra="allow")

    input: str | list[dict[str, Any]]
    instructions: str = ""
    max_output_tokens: PositiveInt | None = None
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    tool_choice: str | dict[str, Any] = "auto"
    include: list[Literal["reasoning.encrypted_content"]] = []  # a thought comes back as it is
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False


def read(fields: dict[str, Any]) -> Chat:
    for name in fields.keys() & {"previous_response_id", "conversation"}:
        raise Refusal(f"{name} cannot be honoured, since nothing is stored. Send the whole history as input.", name)
    for name in fields.keys() & _OF_CHATS_ALONE:
        raise Refusal(f"{name} is a parameter of /v1/chat/completions", name)
    asked = validated(_Parameters, fields)
    system = [{"role": "system", "content": asked.instructions}] if asked.instructions else []
    items = [{"role": "user", "content": asked.input}] if isinstance(asked.input, str) else asked.input
    form = asked.text.format
    if form is not None and form.get("type") == "json_schema":
        form = {"type": "json_schema", "json_schema": form}
    choice = asked.tool_choice
    chat = {
        "messages": [*system, *items],
        "max_completion_tokens": asked.max_output_tokens,
        "response_format": form,
        "reasoning_effort": asked.reasoning.effort,
        "tool_choice": choice if isinstance(choice, str) else {"function": choice},
    }
    return read_chat((asked.model_extra or {}) | present(chat))


class _Response:
    """Its items have the same ids and places while it streams as once it is whole."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.id = secrets.token_hex(12)
        self.created = int(time.time())

    def text_item(self, field: str, text: str) -> dict[str, Any]:
        if field == "thought":
            parts = [{"type": "reasoning_text", "text": text}]
            return {"type": "reasoning", "id": f"rs_{self.id}", "summary": [], "content": parts}
        content = [{"type": "output_text", "text": text, "annotations": [], "logprobs": []}]
        return {
            "type": "message",
            "id": f"msg_{self.id}",
            "role": "assistant",
            "status": "completed",
            "content": content,
        }

    def items(self) -> list[dict[str, Any]]:
        reply = self.draft.reply
        items = [self.text_item("thought", reply.thought)] if reply.thought else []
        if reply.content or not reply.calls:
            items.append(self.text_item("content", reply.content))
        for number, function in enumerate(reply.functions):
            ids = {"id": f"fc_{self.id}{number}", "call_id": f"call_{self.id}{number}"}
            items.append({"type": "function_call", **ids, **function, "status": "completed"})
        return items

    def begun(self) -> dict[str, Any]:
        chat = self.draft.chat
        choice = chat.parameters.tool_choice
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": chat.parameters.model,
            "status": "in_progress",
            "output": [],
            "tools": [{"type": "function", **tool["function"]} for tool in chat.tools],
            "tool_choice": choice if isinstance(choice, str) else {"type": "function", "name": choice.function.name},
            "parallel_tool_calls": chat.parameters.parallel_tool_calls,
        }

    def ended(self) -> dict[str, Any]:
        prompt, sampled = self.draft.prompt_tokens, len(self.draft.turn.result().segment)
        usage = {
            "input_tokens": prompt,
            "output_tokens": sampled,
            "total_tokens": prompt + sampled,
            # Clients insist on these, which are not counted.
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        response = self.begun() | {"status": "completed", "output": self.items(), "usage": usage}
        if self.draft.reply.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response


def whole(drafts: list[Draft]) -> dict[str, Any]:
    return _Response(drafts[0]).ended()


async def stream(drafts: list[Draft]) -> AsyncIterator[str]:
    numbers = count()
    async for kind, fields in _events(_Response(drafts[0])):
        event = {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}
        yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


Event = tuple[str, dict[str, Any]]
_STREAMS = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}


async def _events(response: _Response) -> AsyncIterator[Event]:
    yield "created", {"response": response.begun()}
    begun: list[str] = []
    async for _, field, text in streamed([response.draft]):
        if field == "end":
            break
        item = response.text_item(field, "")
        if field not in begun:
            begun.append(field)
            for event in _opening(item, len(begun) - 1):
                yield event
        yield _delta(item, begun.index(field), text)
    ended = response.ended()
    for place, item in enumerate(ended["output"]):
        for event in [*(_opening(item, place) if place >= len(begun) else ()), *_closing(item, place)]:
            yield event
    yield ended["status"], {"response": ended}


def _where(item: dict[str, Any], place: int) -> dict[str, Any]:
    where = {"item_id": item["id"], "output_index": place}
    return where if item["type"] == "function_call" else where | {"content_index": 0, "logprobs": []}


def _delta(item: dict[str, Any], place: int, text: str) -> Event:
    return f"{_STREAMS[item['type']]}.delta", _where(item, place) | {"delta": text}


def _opening(item: dict[str, Any], place: int) -> Iterator[Event]:
    begun = item | {"status": "in_progress"}
    if item["type"] == "function_call":  # which comes in one piece
        yield "output_item.added", {"output_index": place, "item": begun | {"arguments": ""}}
        yield _delta(item, place, item["arguments"])
    else:
        yield "output_item.added", {"output_index": place, "item": begun | {"content": []}}
        yield "content_part.added", _where(item, place) | {"part": item["content"][0]}


def _closing(item: dict[str, Any], place: int) -> Iterator[Event]:
    where, done = _where(item, place), f"{_STREAMS[item['type']]}.done"
    if item["type"] == "function_call":
        yield done, where | {"name": item["name"], "arguments": item["arguments"]}
    else:
        yield done, where | {"text": item["content"][0]["text"]}
        yield "content_part.done", where | {"part": item["content"][0]}
    yield "output_item.done", {"output_index": place, "item": item}
