"""Drafts as OpenAI's chat completion, or as its stream of chunks."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from tapetum.endpoint.drafts import Draft, Reply

_CHUNK_SECONDS = 0.05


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
    functions = [{"name": one.name, "arguments": json.dumps(one.arguments, ensure_ascii=False)} for one in reply.calls]
    return [{"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": one} for one in functions]


async def completion(drafts: list[Draft]) -> dict[str, Any]:
    await asyncio.wait([draft.turn for draft in drafts])  # which, unlike awaiting them, does not cancel them with it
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


async def chunks(drafts: list[Draft]) -> AsyncIterator[dict[str, Any]]:
    head = _head(drafts, "chat.completion.chunk")

    def chunk(draft: Draft, delta: dict[str, Any], **more: Any) -> dict[str, Any]:
        return {**head, "choices": [{"index": drafts.index(draft), "delta": delta, "finish_reason": None, **more}]}

    sent = {draft: {"reasoning_content": 0, "content": 0} for draft in drafts}  # characters
    for draft in drafts:
        yield chunk(draft, {"role": "assistant", "content": ""})
    while sent:
        await asyncio.wait([draft.turn for draft in sent], timeout=_CHUNK_SECONDS)
        for draft, lengths in list(sent.items()):
            reply = draft.reply if draft.turn.done() else draft.so_far()
            for name, text in (("reasoning_content", reply.thought), ("content", reply.content)):
                if new := text[lengths[name] :]:
                    lengths[name] = len(text)
                    yield chunk(draft, {name: new})
            for index, call in enumerate(_calls(reply)):
                yield chunk(draft, {"tool_calls": [{"index": index, **call}]})
            if reply.finish_reason:
                del sent[draft]
                yield chunk(draft, {}, finish_reason=reply.finish_reason, logprobs=_logprobs(draft))
    if drafts[0].chat.parameters.stream_options.get("include_usage"):
        yield {**head, "choices": [], "usage": _usage(drafts)}
