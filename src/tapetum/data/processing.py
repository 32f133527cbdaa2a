"""One image or clip through the model's processor. One at a time bounds the memory, and lets each have its options."""

import io
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers.video_utils import VideoMetadata
from xxhash import xxh3_128_hexdigest

from tapetum.config.data import DataConfig
from tapetum.data.images import asked_size, load_image, padded, thumbnail
from tapetum.data.positions import Grid
from tapetum.data.references import KNOWN_OPTIONS, MediaRef
from tapetum.data.video import Clip, load_video
from tapetum.errors import RowError, UserError, brief
from tapetum.model.files.pretrained import Pretrained
from tapetum.model.files.vocabulary import call_settings
from tapetum.types import Media, Size

_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_FRAME_TOKENS = 128, 768  # qwen-vl-utils' bounds for a frame, where a row's options give only some


class Processed(NamedTuple):
    text: str  # takes the place of the placeholder
    tokens: int  # in that text
    media: list[Media]
    grids: list[Grid]
    thumbnail: bytes
    size: Size
    seen_size: Size  # as the model sees it
    placeholder: str = ""
    png: bytes | None = None  # the processor's input, where a server runs the processor again


class MediaProcessor:
    def __init__(self, pretrained: Pretrained, config: DataConfig, keep_png: bool) -> None:
        self.processor = pretrained.processor
        self.detokenize = pretrained.detokenize
        self.spec = pretrained.spec
        self.config = config
        self.dtype = pretrained.dtype
        self.keep_png = keep_png
        self.call_settings = call_settings(pretrained.processor_settings) if self.spec.family.opaque else {}
        self._expansions: dict[object, tuple[str, int]] = {}  # of an image's placeholder, by its size

    def __call__(self, item: MediaRef, placeholder: str, several: bool = False) -> Processed:
        """`several` says that its turn has other images too."""
        family = self.spec.family
        if item.kind == "image":
            image = load_image(item.cell, item.folders, self.config.max_image_pixels, item.page)
            inputs = self._image_inputs(image, item.options)
        else:
            clip = load_video(item, self.config)
            image = Image.fromarray(clip.frames[len(clip.frames) // 2])
            inputs = self._clip_inputs(clip, item.options)
        try:
            if item.kind == "image" and family.gridded:
                return self._gridded_image(image, inputs, placeholder)
            if (
                item.kind == "image"
                and several
                and "batch_num_images" in self.processor.image_processor.model_input_names
            ):
                encoded, ids = self._process_among_others(inputs["images"][0], placeholder)
            else:
                encoded, ids = self._process(inputs, placeholder)
        except (ValueError, TypeError) as error:
            raise RowError(f"the processor refuses it: {brief(str(error), 300)}") from None
        grids: list[Grid] = []
        if family.opaque:
            media = [self._opaque(encoded, ids)]
        elif family.tiled:
            media = self._tiles(encoded, ids)
        else:
            media, grids = self._gridded(encoded, item.kind)
        seen = self._seen_size(encoded) or image.size
        png = None
        if self.keep_png:
            inputs["images"][0].save(file := io.BytesIO(), "PNG", compress_level=1)
            png = file.getvalue()
        return Processed(
            self.detokenize(ids), len(ids), media, grids, thumbnail(image), image.size, seen, placeholder, png
        )

    def _process(self, inputs: dict[str, Any], placeholder: str) -> tuple[Any, list[int]]:
        if self.call_settings and "images" in inputs:
            inputs = {**inputs, "images_kwargs": {**self.call_settings, **inputs.get("images_kwargs", {})}}
        encoded = self.processor(
            text=[placeholder], **inputs, text_kwargs={"add_special_tokens": False}, return_tensors="pt"
        )
        return encoded, encoded["input_ids"][0].tolist()

    def _process_among_others(self, image: Image.Image, placeholder: str) -> tuple[Any, list[int]]:
        """LLaVA-OneVision tiles only a lone image, so it is shown this one twice."""
        encoded, ids = self._process({"images": [[image, image]]}, 2 * placeholder)
        return {name: values[:1] for name, values in encoded.items()}, ids[: len(ids) // 2]

    def _gridded_image(self, image: Image.Image, inputs: dict[str, Any], placeholder: str) -> Processed:
        """The whole processor costs more than its image part, and its text depends on the size alone."""
        encoded = self.processor.image_processor(
            inputs["images"], **inputs.get("images_kwargs", {}), return_tensors="pt"
        )
        media, grids = self._gridded(encoded, "image")
        key = placeholder, media[0].tokens
        if key not in self._expansions:
            _, ids = self._process(inputs, placeholder)
            self._expansions[key] = self.detokenize(ids), len(ids)
        patch = self.spec.config.vision_config.patch_size
        seen = media[0].grid[2] * patch, media[0].grid[1] * patch
        return Processed(*self._expansions[key], media, grids, thumbnail(image), image.size, seen)

    @property
    def _factor(self) -> int:
        vision = self.spec.config.vision_config
        return vision.patch_size * vision.spatial_merge_size

    def _image_inputs(self, image: Image.Image, options: Mapping[str, float]) -> dict[str, Any]:
        if not options:
            return {"images": [image]}
        if not self.spec.family.mrope:  # its processor then fits whatever is left to its own sizes
            size = asked_size(*image.size, options, 1, 1, self.config.max_image_pixels)
            return {"images": [padded(image.resize(size))]}
        bounds = self.processor.image_processor.size
        size = asked_size(*image.size, options, self._factor, bounds["shortest_edge"], bounds["longest_edge"])
        return {"images": [image.resize(size)], "images_kwargs": {"do_resize": False}}

    def _clip_inputs(self, clip: Clip, options: Mapping[str, float]) -> dict[str, Any]:
        videos = self.processor.video_processor
        metadata = VideoMetadata(
            clip.length, clip.fps, duration=clip.length / clip.fps, frames_indices=list(clip.indices)
        )
        settings = {"do_sample_frames": False, "video_metadata": [metadata], "input_data_format": "channels_last"}
        frames = clip.frames
        limit = self.config.video.max_pixels
        if "cap_pixels_per_frame" in videos.valid_kwargs.__annotations__:
            settings["cap_pixels_per_frame"] = True  # as Qwen's own tools do
        sized = options.keys() & {*KNOWN_OPTIONS["image"], "total_pixels"}
        if not self.spec.family.mrope:
            if sized or limit:
                most = min(
                    limit or np.inf, options.get("total_pixels", np.inf) / len(frames), self.config.max_image_pixels
                )
                size = asked_size(frames.shape[2], frames.shape[1], options, 1, 1, most)
                frames = np.stack([Image.fromarray(frame).resize(size) for frame in frames])  # type: ignore[misc]
        elif sized:
            size = self._frame_size(frames, options)
            frames = np.stack([Image.fromarray(frame).resize(size) for frame in frames])  # type: ignore[misc]
            settings["do_resize"] = False
        elif limit:
            if self.spec.family.video_time == "timestamps":  # Qwen3 counts a whole clip's pixels, Qwen2 one frame's
                limit *= len(frames)
            settings["size"] = {"shortest_edge": min(limit, videos.size["shortest_edge"]), "longest_edge": limit}
        # As a chat's are passed, a list for each prompt. SmolVLM2 insists on that in transformers 5.17.
        return {"videos": [[frames]] if self.spec.family.tiled else [frames], "videos_kwargs": settings}

    def _frame_size(self, frames: Any, options: Mapping[str, float]) -> tuple[int, int]:
        least, most = (tokens * self._factor**2 for tokens in _FRAME_TOKENS)
        share = options.get("total_pixels", np.inf) / len(frames) * 2
        bound = max(min(most, share), options.get("min_pixels", least) * 1.05)
        if {"resized_height", "resized_width"} <= options.keys():
            bound = self.config.max_image_pixels / len(frames)
        bound = min(bound, self.config.video.max_pixels or bound, self.config.max_image_pixels)
        return asked_size(frames.shape[2], frames.shape[1], options, self._factor, least, bound)

    def _media(self, pixels: Tensor, grid: tuple[int, int, int], tokens: int, seconds: float = 1.0) -> Media:
        pixels = pixels.to(self.dtype).contiguous()
        digest = xxh3_128_hexdigest(pixels.view(torch.uint8).numpy().data)
        return Media(pixels, grid, tokens, f"{digest}{grid}", seconds)

    def _seen_size(self, encoded: Any) -> Size | None:
        """Where the processor's outputs tell. Of a tiled image, that of one tile."""
        if "image_grid_thw" in encoded:
            _, height, width = (encoded["image_grid_thw"][0] * self.processor.image_processor.patch_size).tolist()
            return width, height
        shape = list(encoded["pixel_values"].shape) if "pixel_values" in encoded else []
        return (shape[-1], shape[-2]) if len(shape) > 3 else None

    def _opaque(self, encoded: Any, ids: list[int]) -> Media:
        clip = "pixel_values_videos" in encoded
        inputs = {name: value for name, value in encoded.items() if isinstance(value, Tensor)}
        pixels = inputs.pop("pixel_values_videos" if clip else "pixel_values")
        inputs = {name: value for name, value in inputs.items() if name not in _PER_TOKEN}
        tokens = int(np.isin(ids, self.spec.placeholders).sum())
        grid = 1, 1, pixels.shape[:-1].numel()  # for counting FLOPs
        if pixels.dim() > 3:
            patch = np.max(getattr(self.spec.config.vision_config, "patch_size", 14))
            grid = pixels.shape[:-3].numel(), int(pixels.shape[-2] // patch), int(pixels.shape[-1] // patch)
        media = self._media(pixels, grid, tokens)
        others = xxh3_128_hexdigest(b"".join(value.numpy().tobytes() for value in inputs.values()))
        return replace(media, key=media.key + others, clip=clip, inputs=inputs)

    def _tiles(self, encoded: Any, ids: list[int]) -> list[Media]:
        tiles = encoded["pixel_values"][0]  # or a clip's frames
        config = self.spec.config
        side = tiles.shape[-1] // config.vision_config.patch_size
        tokens = (side // config.scale_factor) ** 2
        if tokens * len(tiles) != ids.count(config.image_token_id) or side % config.scale_factor:
            raise UserError(
                f"model.processor: a tile of {tiles.shape[-1]} pixels gives {(side / config.scale_factor) ** 2:g} "
                f"tokens, but image_seq_len is {self.processor.image_seq_len}. Set it and max_image_size together."
            )
        return [self._media(tile[None], (1, side, side), tokens) for tile in tiles]

    def _gridded(self, encoded: Any, kind: str) -> tuple[list[Media], list[Grid]]:
        vision = self.spec.config.vision_config
        timing = self.spec.family.video_time if kind == "video" else None
        time, height, width = encoded[f"{kind}_grid_thw"][0].tolist()
        rows = height // vision.spatial_merge_size
        columns = width // vision.spatial_merge_size
        apart = encoded["second_per_grid_ts"][0] if timing == "seconds" else 1
        pixels = encoded["pixel_values" if kind == "image" else "pixel_values_videos"]
        media = self._media(pixels, (time, height, width), time * rows * columns, float(apart))
        if timing == "timestamps":  # text between the frames carries the time
            return [media], [Grid(1, rows, columns)] * time
        step = vision.tokens_per_second * apart if timing == "seconds" else 1
        return [media], [Grid(time, rows, columns, float(step))]
