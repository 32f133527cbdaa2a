"""Pixels are too large to send, so a rank that needs a row's builds them again from the row."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor

from tapetum.data.dataset import PromptDataset
from tapetum.errors import UserError
from tapetum.types import Origin, Segment


def with_pixels(segment: Segment, pixels: Mapping[str, Tensor]) -> Segment:
    return replace(segment, media=tuple(replace(one, pixels=pixels.get(one.key, one.pixels)) for one in segment.media))


def lacks_pixels(segment: Segment) -> bool:
    return any(not item.pixels.numel() for item in segment.media)


class PixelStore:
    """The pixels of the last `kept` rows stay, from sampling to learning."""

    def __init__(self, dataset: Callable[[str, int, bool], PromptDataset], kept: int) -> None:
        self._dataset = dataset
        self._kept = kept
        self._rows: dict[Origin, dict[str, Tensor]] = {}

    async def restored(self, prompt: Segment) -> Segment:
        if (origin := prompt.origin) is None or not lacks_pixels(prompt):
            return prompt
        if (pixels := self._rows.pop(origin, None)) is None:
            pixels = await self._dataset(origin.key, origin.replies, origin.teacher).pixels(origin.row)
        if lacks_pixels(restored := with_pixels(prompt, pixels)):
            raise UserError(f"{origin.key}: row {origin.row} is not the same on every rank")
        self._rows = dict([*self._rows.items(), (origin, pixels)][-self._kept :])
        return restored
