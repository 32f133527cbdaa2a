"""Drafts as OpenAI's chat completion, or as its stream of chunks."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from tapetum.endpoint.drafts import Draft, Reply, streamed


def _head(drafts: list[Draft], kind: str) -> dict[str, Any]:
    model = drafts[0].chat.parameters.model
    return {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def _usage(drafts: list[Draft]) -> dict[str, int]:
    prompt = drafts[0].prompt_tokens
    sampled = sum(len(draft.turn.result().segment) for draft in drafts)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}


def _logprobs(draft: Draft) -> dict[str, Any] | None:
    if not draft.chat.parameters.logprobs:
        return None
    segment = draft.turn.result().segment
    tokens = [draft.builder.pretrained.detokenize([token]) for token in segment.ids.tolist()]
    pairs = zip(tokens, segment.logprobs.tolist(), strict=True)
    return {
        "content": [{"token": token, "logprob": value, "bytes": None, "top_logprobs": []} for token, value in pairs]
    }


def _calls(reply: Reply) -> list[dict[str, Any]]:
    return [{"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": one} for one in reply.functions]


def whole(drafts: list[Draft]) -> dict[str, Any]:
    choices = []
    for index, draft in enumerate(drafts):
        reply = draft.reply
        message: dict[str, Any] = {"role": "assistant", "content": reply.content}
        if reply.calls:
            message |= {"content": reply.content or None, "tool_calls": _calls(reply)}
        if reply.thought:
            message["reasoning_content"] = reply.thought
        choices.append(
            {"index": index, "message": message, "logprobs": _logprobs(draft), "finish_reason": reply.finish_reason}
        )
    return {**_head(drafts, "chat.completion"), "choices": choices, "usage": _usage(drafts)}


async def stream(drafts: list[Draft]) -> AsyncIterator[str]:
    async for chunk in _chunks(drafts):
        yield f"data: {json.dumps(chunk)}\n\n"
    yield "data: [DONE]\n\n"


async def _chunks(drafts: list[Draft]) -> AsyncIterator[dict[str, Any]]:
    head = _head(drafts, "chat.completion.chunk")

    def chunk(draft: Draft, delta: dict[str, Any], **more: Any) -> dict[str, Any]:
        return {**head, "choices": [{"index": drafts.index(draft), "delta": delta, "finish_reason": None, **more}]}

    for draft in drafts:
        yield chunk(draft, {"role": "assistant", "content": ""})
    async for draft, field, text in streamed(drafts):
        if field != "end":
            yield chunk(draft, {"reasoning_content" if field == "thought" else field: text})
            continue
        for index, call in enumerate(_calls(draft.reply)):
            yield chunk(draft, {"tool_calls": [{"index": index, **call}]})
        yield chunk(draft, {}, finish_reason=draft.reply.finish_reason, logprobs=_logprobs(draft))
    if drafts[0].chat.parameters.stream_options.get("include_usage"):
        yield {**head, "choices": [], "usage": _usage(drafts)}
