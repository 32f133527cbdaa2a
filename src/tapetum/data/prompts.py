"""A row into token ids, positions and pixels, by the model's own chat template and processor."""

import hashlib
import re
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from PIL import Image
from torch import Tensor
from transformers.video_utils import VideoMetadata

from tapetum.config.schema import Config
from tapetum.data.images import load_image, thumbnail
from tapetum.data.positions import Grid, mrope_positions
from tapetum.data.rows import Row
from tapetum.data.video import Clip, load_video
from tapetum.errors import PromptTooLong, RowError, UserError
from tapetum.model.pretrained import Pretrained
from tapetum.types import Media, Problem, Segment, text_positions

_CHARACTERS_PER_TOKEN = 64  # more than any tokenizer reaches, so longer text is refused without tokenizing it


class PromptBuilder:
    def __init__(self, pretrained: Pretrained, config: Config, pin: bool = False) -> None:
        self.processor = pretrained.processor
        self.tokenizer = pretrained.tokenizer
        self.spec = pretrained.spec
        self.config = config
        self.dtype: torch.dtype = getattr(torch, str(config.model.dtype))
        self.pin = pin
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        special |= set(self.tokenizer.convert_ids_to_tokens(self.spec.placeholders))
        self._special = re.compile("|".join(map(re.escape, sorted(special))) or "(?!)")
        self.tokenizer("")  # the first call sets truncation, which is not safe from several threads

    def vet(self, row: Row) -> None:
        """The faults that show without opening any media."""
        for message in row.messages:
            text = "".join(part.get("text", "\0") for part in message["content"])
            if typed := self._special.search(text):
                raise RowError(f"the text holds {typed[0]}, which the model would read as a control token")
            if re.search("[\ud800-\udfff]", text):
                raise RowError("the text holds half of a Unicode surrogate pair")
        for kind, _ in row.media:
            if self.config.model.text_only:
                raise RowError(f"it has {kind}s, and model.text_only leaves out the vision tower")
            if not self.spec.family.tower or (kind == "video" and not self.spec.family.video_time):
                raise RowError(f"it has {kind}s, which a {self.spec.config.model_type} model cannot take")

    def render(self, row: Row) -> str:
        messages = row.messages
        if not self.spec.family.tower:
            messages = [{**m, "content": "".join(part["text"] for part in m["content"])} for m in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=self.processor.chat_template if isinstance(self.processor.chat_template, str) else None,
                tokenize=False,
                add_generation_prompt=True,
                **self.config.model.template_kwargs,
            )
        except TemplateError as error:
            raise RowError(f"the chat template refuses it: {error}") from None

    def __call__(self, index: int, row: Row) -> Problem:
        self.vet(row)
        text = self.render(row)
        data = self.config.data
        if len(text) > _CHARACTERS_PER_TOKEN * data.max_prompt_tokens:
            raise PromptTooLong(f"{len(text)} characters cannot fit data.max_prompt_tokens={data.max_prompt_tokens}")
        images = [load_image(cell, row.folder, data.max_image_pixels) for kind, cell in row.media if kind == "image"]
        clips = [load_video(cell, row.folder, data) for kind, cell in row.media if kind == "video"]
        encoded = self._encode(text, images, clips)
        ids = np.asarray(encoded["input_ids"][0], np.int64)
        if len(ids) > data.max_prompt_tokens:
            raise PromptTooLong(f"its {len(ids)} tokens are more than data.max_prompt_tokens={data.max_prompt_tokens}")
        is_placeholder = np.isin(ids, self.spec.placeholders)
        if not row.media:
            media = []
            positions = text_positions(len(ids))
        elif self.spec.family.tiled:
            media = self._tiles(encoded, int(is_placeholder.sum()))
            positions = text_positions(len(ids))
        else:
            media, grids = self._gridded(encoded, [kind for kind, _ in row.media])
            positions = mrope_positions(is_placeholder, grids)
        shown = [*images, *(Image.fromarray(clip.frames[len(clip.frames) // 2]) for clip in clips)]
        return Problem(index, Segment(ids, positions, tuple(media)), row.task, text, tuple(map(thumbnail, shown)))

    def _encode(self, text: str, images: list[Image.Image], clips: list[Clip]) -> Any:
        if not images and not clips:
            return self.tokenizer([text], add_special_tokens=False)
        media: dict[str, Any] = {"images": images} if images else {}
        if clips:
            metadata = [VideoMetadata(clip.length, clip.fps, frames_indices=list(clip.indices)) for clip in clips]
            options = {"do_sample_frames": False, "video_metadata": metadata, "input_data_format": "channels_last"}
            if "cap_pixels_per_frame" in self.processor.video_processor.valid_kwargs.__annotations__:
                options["cap_pixels_per_frame"] = True  # as Qwen's own tools do
            if limit := self.config.data.video.max_pixels:
                # Qwen3's processor counts the pixels of a whole clip, and Qwen2's those of one frame.
                limit *= min(len(clip.frames) for clip in clips) if self.spec.family.video_time == "timestamps" else 1
                least = min(limit, self.processor.video_processor.size["shortest_edge"])
                options["size"] = {"shortest_edge": least, "longest_edge": limit}
            media |= {"videos": [clip.frames for clip in clips], "videos_kwargs": options}
        try:
            return self.processor(text=[text], **media, text_kwargs={"add_special_tokens": False}, return_tensors="pt")
        except (ValueError, TypeError) as error:
            raise RowError(f"the processor refuses it: {error}") from None

    def _media(self, pixels: Tensor, grid: tuple[int, int, int], tokens: int, seconds: float = 1.0) -> Media:
        pixels = torch.empty(pixels.shape, dtype=self.dtype, pin_memory=self.pin).copy_(pixels)
        digest = hashlib.sha256(pixels.view(torch.uint8).numpy().data)
        return Media(pixels, grid, tokens, f"{digest.hexdigest()[:32]}{grid}", seconds)

    def _tiles(self, encoded: Any, placeholders: int) -> list[Media]:
        tiles = encoded["pixel_values"][0]
        config = self.spec.config
        side = tiles.shape[-1] // config.vision_config.patch_size
        tokens = (side // config.scale_factor) ** 2
        if tokens * len(tiles) != placeholders or side % config.scale_factor:
            raise UserError(
                f"model.processor: a tile of {tiles.shape[-1]} pixels gives {(side / config.scale_factor) ** 2:g} "
                f"tokens, but image_seq_len is {self.processor.image_seq_len}. Set it and max_image_size together."
            )
        return [self._media(tile[None], (1, side, side), tokens) for tile in tiles]

    def _gridded(self, encoded: Any, kinds: list[str]) -> tuple[list[Media], list[Grid]]:
        vision = self.spec.config.vision_config
        timing = self.spec.family.video_time
        items = {}
        for kind, key in (("image", "pixel_values"), ("video", "pixel_values_videos")):
            if kind in kinds:
                shapes = encoded[f"{kind}_grid_thw"]
                items[kind] = zip(encoded[key].split(shapes.prod(1).tolist()), shapes.tolist(), strict=True)
        seconds = iter(encoded.get("second_per_grid_ts", ()))
        media = []
        grids = []
        for kind in kinds:
            pixels, (time, height, width) = next(items[kind])
            rows = height // vision.spatial_merge_size
            columns = width // vision.spatial_merge_size
            timed = kind == "video" and timing == "seconds"
            apart = next(seconds) if timed else 1
            media.append(self._media(pixels, (time, height, width), time * rows * columns, float(apart)))
            if kind == "video" and timing == "timestamps":  # text between the frames carries the time
                grids += [Grid(1, rows, columns)] * time
            else:
                step = vision.tokens_per_second * apart if timed else 1
                grids.append(Grid(time, rows, columns, float(step)))
        return media, grids
