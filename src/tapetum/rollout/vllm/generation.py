"""One group from one server: token ids in, token ids out."""

import base64
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapetum.errors import UserError
from tapetum.model.files.pretrained import Pretrained
from tapetum.rollout.engine import Request, SequenceId, Turn, stop_string_end
from tapetum.rollout.vllm.media import features
from tapetum.rollout.vllm.server import Fault, Refused, Server
from tapetum.types import Routes, Segment

MAX_BANNED = 1024  # vLLM's limit on biased ids


def generate_group(
    server: Server,
    pretrained: Pretrained,
    request: Request,
    version: Callable[[str], int],
    adapter: str | None,
) -> list[Turn]:
    prompt = request.prompt
    limits = request.max_tokens
    params = request.params
    _require_room(server, request, max(limits))
    body = {
        "model": adapter or server.name,
        "token_ids": prompt.ids.tolist(),
        "return_token_ids": True,
        "sampling_params": {
            "n": len(limits),
            "max_tokens": max(limits),
            "temperature": 0.0 if params.top_k == 1 else params.temperature,
            "logprobs": 0,
            "logit_bias": dict.fromkeys(pretrained.banned, -1e9),
            "stop_token_ids": sorted(pretrained.stops),
            "ignore_eos": True,  # so that only our stop ids count
            "stop": list(params.stop),
            "detokenize": bool(params.stop),
        },
    }
    if prompt.unprocessed is not None:
        urls = [f"data:image/png;base64,{base64.b64encode(image).decode()}" for image in prompt.unprocessed.images]
        body["token_ids"] = prompt.unprocessed.ids.tolist()
        body["content_parts"] = [{"type": "image_url", "url": url} for url in urls]
    elif prompt.media:
        raw = server.setting("model_config.multimodal_config.mm_device_do_normalize")
        body["features"] = features(prompt, pretrained.spec, pretrained.processor.image_processor if raw else None)
    try:
        reply = server.call("/inference/v1/generate", body)
    except Refused as refusal:
        if adapter and refusal.status == 404:
            raise Fault("it has lost the adapter") from refusal
        raise
    if reply["prompt_token_ids"] != prompt.ids.tolist():
        cause = "It may have expanded the placeholders a second time."
        if prompt.unprocessed is not None:
            cause = "It processes the images otherwise than transformers does with model.processor."
        raise UserError(
            f"The vLLM server at {server.url} changed the {len(prompt)} prompt tokens of {_described(request).lower()} "
            f"into {len(reply['prompt_token_ids'])} others. {cause}"
        )
    choices = zip(sorted(reply["choices"], key=lambda choice: choice["index"]), limits, strict=True)
    turns = []
    for number, (choice, limit) in enumerate(choices):
        end = (
            stop_string_end(choice["token_ids"][:limit], 0, params.stop, pretrained.detokenize) if params.stop else None
        )
        segment = _segment(choice, end or limit, version, adapter)
        truncated = end is None and segment.ids[-1] not in pretrained.stops
        routes = _routes(choice, pretrained.spec.expert_layers, len(prompt), len(segment))
        turns.append(Turn(SequenceId(request.id, number), segment, truncated, routes))
    return turns


def _routes(choice: dict[str, Any], layers: Sequence[int], prompt: int, sampled: int) -> Routes | None:
    """With --enable-return-routed-experts, a server gives each layer's experts for every token but the last."""
    if not layers or not choice.get("routed_experts"):
        return None
    chosen = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    if len(chosen) != (expected := prompt + len(choice["token_ids"]) - 1):
        raise Fault(f"it gave the experts of {len(chosen)} tokens, where {expected} have run")
    chosen = chosen[: prompt + sampled - 1, list(layers)].astype(np.int16)
    return Routes(chosen[:prompt], chosen[prompt:])


def _described(request: Request) -> str:
    return "A prompt" if request.prompt.origin is None else f"Row {request.prompt.origin.row}"


def _require_room(server: Server, request: Request, limit: int) -> None:
    """vLLM would cut the completions short without a word."""
    prompt = request.prompt
    media = server.setting("model_config.multimodal_config") or {}
    if (needed := len(prompt) + limit) > (room := server.setting("model_config.max_model_len")):
        raise UserError(
            f"{_described(request)} and its completion need {needed} tokens, and the vLLM server at {server.url} "
            f"takes {room}. Raise its --max-model-len, or lower data.max_prompt_tokens or rollout.max_new_tokens."
        )
    counts = [(media.get("limit_per_prompt", {}).get(kind) or {}).get("count") for kind in ("image", "video")]
    if prompt.media and (media.get("language_model_only") or counts == [0, 0]):
        raise UserError(
            f"{_described(request)} has media, and the vLLM server at {server.url} runs without its vision tower. "
            "Start it with --no-language-model-only and a --limit-mm-per-prompt above 0."
        )


def _segment(choice: dict[str, Any], limit: int, version: Callable[[str], int], adapter: str | None) -> Segment:
    if choice["finish_reason"] not in ("stop", "length"):
        raise Fault(f"a completion ended with {choice['finish_reason']}")
    ids = choice["token_ids"][:limit]
    logprobs = [token["logprob"] for token in choice["logprobs"]["content"][:limit]]
    versions = np.zeros(len(ids), np.int64)
    for span in sorted(choice["weight_versions"], key=lambda span: span["start"]):  # weights may change on the way
        versions[span["start"] :] = version(span["version"])
    if adapter:
        versions[:] = version(adapter)
    return Segment.sampled(ids, logprobs, versions)
