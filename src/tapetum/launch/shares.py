"""Each rank gets only its own micro-batches from the first, so the bytes sent grow no faster than the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch.distributed as dist

from tapetum.launch.pixels import PixelStore, with_pixels
from tapetum.learn.backends.distributed import Share
from tapetum.learn.packing import MicroBatch
from tapetum.types import Segment
from tapetum.utils.event_loop import EventLoopThread, gather


def _with_segments(batches: list[MicroBatch], change: Callable[[Segment], Segment]) -> list[MicroBatch]:
    """Samples that share a prompt go on sharing it."""
    prompt = cache(change)
    changed = []
    for batch in batches:
        groups = [
            [replace(one, prompt=prompt(one.prompt), tokens=change(one.tokens)) for one in siblings]
            for siblings in batch.groups
        ]
        changed.append(replace(batch, groups=groups))
    return changed


def _for_sending(share: Share) -> Share:
    """An observation has no row to be built again from, so its pixels go along: once, however many hold it."""
    samples = [sample for batch in share.batches for sample in batch.samples]
    pixels = {
        item.key: item.pixels
        for one in samples
        for item in (*one.prompt.media, *one.tokens.media)
        if item.pixels.numel()
    }

    def light(segment: Segment) -> Segment:
        bare = segment.without_pixels()
        return with_pixels(bare, pixels) if share.embeds and segment.origin is None else bare

    return Share(_with_segments(share.batches, light), share.embeds)


class GlooCourier:
    def __init__(self, pixels: PixelStore, thread: EventLoopThread, group: Any) -> None:
        self._pixels = pixels
        self._thread = thread
        self._group = group

    def scatter(self, shares: Sequence[Share]) -> list[MicroBatch]:
        received: list[Any] = [None]
        sent = [None, *map(_for_sending, shares[1:])] if shares else None
        dist.scatter_object_list(received, sent, 0, self._group)
        batches, embeds = shares[0] if shares else received[0]
        if not embeds:
            return batches
        prompts = list({sample.prompt for batch in batches for sample in batch.samples})
        restored = dict(zip(prompts, self._thread.run(gather(map(self._pixels.restored, prompts))), strict=True))
        return _with_segments(batches, lambda segment: restored.get(segment, segment))

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * dist.get_world_size() if dist.get_rank() == 0 else []
        dist.gather_object(value, values or None, 0, self._group)
        return values
