"""Pixels are too large to broadcast, so only a rank that needs them gets them.

It builds a row's again from the row. An observation has no row, so the first rank sends its pixels by digest.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tapetum.data.dataset import PromptDataset
from tapetum.errors import UserError
from tapetum.types import Origin, Problem, Sample, Segment
from tapetum.utils.event_loop import EventLoopThread, gather


def without_pixels(segment: Segment) -> Segment:
    media = tuple(replace(item, pixels=torch.empty(0)) for item in segment.media)
    return replace(segment, media=media, unprocessed=None)


def _with_pixels(segment: Segment, pixels: Mapping[str, Tensor]) -> Segment:
    return replace(segment, media=tuple(replace(one, pixels=pixels.get(one.key, one.pixels)) for one in segment.media))


def with_segments(samples: Sequence[Sample], change: Callable[[Segment], Segment]) -> list[Sample]:
    """Samples that share a prompt go on sharing it."""
    prompt = cache(change)
    return [replace(sample, prompt=prompt(sample.prompt), tokens=change(sample.tokens)) for sample in samples]


def _missing(segment: Segment) -> set[str]:
    return {item.key for item in segment.media if not item.pixels.numel()}


class PixelStore:
    """The pixels of the last `kept` rows stay, from sampling to learning."""

    def __init__(
        self, dataset: Callable[[str, int, bool], PromptDataset], thread: EventLoopThread, kept: int, group: Any
    ) -> None:
        self._dataset = dataset
        self._thread = thread
        self._kept = kept
        self._group = group
        self._rows: dict[Origin, dict[str, Tensor]] = {}

    async def restored(self, prompt: Segment) -> Segment:
        if (origin := prompt.origin) is None or not _missing(prompt):
            return prompt
        if (pixels := self._rows.pop(origin, None)) is None:
            built = await self._dataset(origin.key, origin.replies, origin.teacher).build(origin.row)
            pixels = {item.key: item.pixels for item in built.prompt.media} if isinstance(built, Problem) else {}
        if _missing(restored := _with_pixels(prompt, pixels)):
            raise UserError(f"{origin.key}: row {origin.row} is not the same on every rank")
        self._rows = dict([*self._rows.items(), (origin, pixels)][-self._kept :])
        return restored

    def fetch(self, everything: Sequence[Sample], own: list[Sample]) -> list[Sample]:
        """Gives the samples in `own` their pixels. All ranks call this together."""
        rebuilt = self._thread.run(gather(map(self.restored, {sample.prompt for sample in own})))
        pixels = {item.key: item.pixels for prompt in rebuilt for item in prompt.media if item.pixels.numel()}
        segments = [part for sample in everything for part in (sample.prompt, sample.tokens) if part.origin is None]
        if observed := {item.key: item.pixels for segment in segments for item in segment.media}:
            wanted = {key for sample in own for key in _missing(sample.prompt) | _missing(sample.tokens)}
            pixels |= self._exchange(wanted - pixels.keys(), observed)
        return with_segments(own, lambda segment: _with_pixels(segment, pixels))

    def _exchange(self, wanted: set[str], held: Mapping[str, Tensor]) -> dict[str, Tensor]:
        first = dist.get_rank() == 0
        asked: list[Any] = [None] * dist.get_world_size()
        dist.gather_object(wanted, asked if first else None, 0, self._group)
        answers = [{key: held[key] for key in keys} for keys in asked] if first else None
        received: list[Any] = [None]
        dist.scatter_object_list(received, answers, 0, self._group)
        return received[0]
