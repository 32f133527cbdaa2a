"""A prompt's pixels in the form that vLLM's own preprocessing gives them, so that the server does none.

So both sides see the same patches and the same token ids, whatever processor settings the server was started with.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from msgspec import msgpack
from torch import Tensor

from tapetum.model.architecture.spec import Spec
from tapetum.types import Media, Segment

_RAW_BYTES = 3  # vLLM's msgpack extension type


def _field(tensor: Tensor, stacked: bool) -> dict[str, Any]:
    """Items of a batch are stacked, or else joined along their first axis."""
    raw = msgpack.Ext(_RAW_BYTES, tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    joining = ["batched", {"keep_on_cpu": True}] if stacked else ["flat", {"slices": [[0, len(tensor), None]]}]
    return {"data": [str(tensor.dtype).removeprefix("torch."), list(tensor.shape), raw], "field": joining}


def _levels(pixels: Tensor, images: Any) -> Tensor:
    """Undo the normalisation. Even from bf16 this gives bytes that normalise to the same values again."""
    # In place and in NumPy, since a step's requests do this side by side, and torch would give each every core.
    values = pixels.to(torch.float32, copy=True).unflatten(1, (3, -1)).numpy()
    if images.do_normalize:
        values *= np.array(images.image_std, np.float32)[:, None]
        values += np.array(images.image_mean, np.float32)[:, None]
    if images.do_rescale:
        values /= images.rescale_factor
    return torch.from_numpy(values.round(out=values).clip(0, 255, out=values).astype(np.uint8)).flatten(1)


def _items(item: Media, clip: bool, spec: Spec, images: Any) -> Iterator[tuple[str, int, dict[str, Any]]]:
    """Each with its modality and its number of tokens."""
    pixels = item.pixels if images is None else _levels(item.pixels, images)
    if clip and spec.family.video_time != "timestamps":
        fields = {"pixel_values_videos": _field(pixels, False), "video_grid_thw": _field(torch.tensor(item.grid), True)}
        if spec.family.video_time == "seconds":
            fields["second_per_grid_ts"] = _field(torch.tensor(item.seconds), True)
        yield "video", item.tokens, fields
        return
    # An item must be one run of tokens, and Qwen3 puts text between frames. Its tower treats them as images anyway.
    frames = item.grid[0]
    grid = _field(torch.tensor([1, *item.grid[1:]]), True)
    for frame in pixels.chunk(frames):
        yield "image", item.tokens // frames, {"pixel_values": _field(frame, False), "image_grid_thw": grid}


def features(prompt: Segment, spec: Spec, images: Any) -> dict[str, Any]:
    """`images` is the image processor if the server normalises pixels itself, and else None."""
    places = np.flatnonzero(np.isin(prompt.ids, spec.placeholders))
    taken = 0
    parts: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for item in prompt.media:
        clip = prompt.ids[places[taken]] != spec.config.image_token_id
        for modality, tokens, fields in _items(item, clip, spec, images):
            packed = msgpack.encode(fields)
            parts["mm_hashes"][modality].append(hashlib.sha256(packed).hexdigest())
            parts["mm_placeholders"][modality].append({"offset": int(places[taken]), "length": tokens})
            parts["kwargs_data"][modality].append(packed)
            taken += tokens
    return parts
