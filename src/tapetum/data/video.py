"""A clip's frames, sampled once, with their places in the source."""

import math
import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from tapetum.config.data import DataConfig
from tapetum.data.images import check_size, load_image
from tapetum.data.references import MediaRef, describe, locate, open_cell
from tapetum.errors import RowError, brief
from tapetum.interop.media import STILL
from tapetum.types import Array

MAX_CLIP_PIXELS = 2**27  # over all sampled frames; larger ones are shrunk as they are read
MAX_FRAMES = 768  # whatever a row asks for
_LOCAL_ONLY = {"protocol_whitelist": "file"}  # a playlist could otherwise name URLs
_INDEXED = ("mp4", "matroska")  # containers in which a seek finds the keyframe that it was given


class Clip(NamedTuple):
    frames: Array  # [frames, height, width, 3]
    indices: list[int]  # a frame's time is its index over `fps`
    fps: float
    length: int  # of the source, in frames


def load_video(video: MediaRef, config: DataConfig) -> Clip:
    try:
        cell = video.cell
        if isinstance(cell, str) and cell and os.path.isdir(folder := locate(cell, video.folders)):
            cell = sorted(
                (path for path in folder.iterdir() if _is_frame(path.name)), key=lambda path: _natural(path.name)
            )
        if isinstance(cell, list | tuple):
            return _from_frames(cell, video, config)
        with open_cell(cell, video.folders) as file:
            return _from_file(file, video.options, config)
    except (OSError, ValueError) as error:
        raise RowError(f"cannot use the video {describe(video.cell)}: {brief(str(error), 400)}") from None


def _is_frame(name: str) -> bool:
    return bool(STILL.fullmatch(name)) and not name.startswith(".")


def _natural(name: str) -> list[Any]:
    """So that frame 2 comes before frame 10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))]


def _choose(total: int, seconds: float, options: Mapping[str, float], config: DataConfig) -> list[int]:
    """Evenly spread, and an even number of them, since a patch spans two frames."""
    if "nframes" in options:
        count = round(options["nframes"] / 2) * 2
        if not 2 <= count <= min(max(2, total), MAX_FRAMES):
            raise ValueError(
                f"nframes={options['nframes']:g} must be from 2 to its {total} frames, and {MAX_FRAMES} at most"
            )
    else:
        least = math.ceil(options.get("min_frames", 4) / 2) * 2
        most = min(options["max_frames"], MAX_FRAMES) if "max_frames" in options else config.video.max_frames
        count = max(2, int(min(max(least, seconds * options.get("fps", config.video.fps)), total, most)) // 2 * 2)
    return np.linspace(0, total - 1, count).round().astype(int).tolist()


def _stacked(frames: Iterator[Image.Image], count: int) -> Array:
    """Only one frame at a time exists at its full size."""
    for place, frame in enumerate(frames):
        if not place:
            size = frame.size
            scale = min(1, math.sqrt(MAX_CLIP_PIXELS / count / (frame.width * frame.height)))
            stack = np.empty((count, max(1, int(frame.height * scale)), max(1, int(frame.width * scale)), 3), np.uint8)
        if frame.size != size:
            raise ValueError("its frames differ in size")
        stack[place] = np.asarray(frame if scale == 1 else frame.resize((stack.shape[2], stack.shape[1])))
    return stack


def _from_frames(cells: Sequence[Any], video: MediaRef, config: DataConfig) -> Clip:
    """Unless the row says otherwise, the frames are `data.video.fps` apart. An odd last one is repeated."""
    if not cells:
        raise ValueError("it has no frames")
    options = video.options
    rate = options.get("raw_fps", options.get("sample_fps", options.get("fps", config.video.fps)))
    indices = [min(index, len(cells) - 1) for index in range(len(cells) + len(cells) % 2)]
    length = len(indices)
    if "nframes" in options or length > options.get("max_frames", config.video.max_frames):
        indices = _choose(len(cells), len(cells), {**options, "fps": 1}, config)
        length = len(cells)
    frames = (load_image(cells[index], video.folders, config.max_image_pixels) for index in indices)
    return Clip(_stacked(frames, len(indices)), indices, rate, length)


def _from_file(file: IO[bytes], options: Mapping[str, float], config: DataConfig) -> Clip:
    import av

    def opened() -> Any:
        file.seek(0)
        return av.open(file, "r", options=_LOCAL_ONLY)

    try:
        with opened() as container:
            stream = container.streams.best("video")
            if stream is None:
                raise ValueError("it has no video stream")
            check_size(stream.width, stream.height, config.max_image_pixels)
            _check_length((container.duration or 0) / 1e6, config)
            rate = stream.average_rate or stream.guessed_rate
            if not rate:
                raise ValueError("it has no frame rate")
            indexed = any(name in container.format.name for name in _INDEXED)
            times, keyframes = (
                _list_packets(container, stream) if indexed else _list_frames(container, stream, rate, config)
            )
            if not times:
                raise ValueError("it has no frames")
            if None in times or times != sorted(times):
                places = list(range(len(times)))
            else:  # by presentation time, which stays right where the frame rate varies
                places = [round((time - times[0]) * stream.time_base * rate) for time in times]
        start = options.get("video_start", 0) * rate
        end = options.get("video_end", math.inf) * rate
        inside = [number for number, place in enumerate(places) if start - 1e-6 <= place <= end + 1e-6]
        if not inside:
            raise ValueError(
                f"it lasts {float((places[-1] + 1) / rate):.1f} s, so no frame lies from video_start to video_end"
            )
        length = places[inside[-1]] - places[inside[0]] + 1
        chosen = [inside[number] for number in _choose(len(inside), float(length / rate), options, config)]
        with opened() as container:
            frames = _stacked(_decode(container, times, keyframes, chosen), len(chosen))
    except av.FFmpegError as error:
        raise ValueError(str(error)) from error
    return Clip(frames, [places[number] for number in chosen], float(rate), length)


def _check_length(seconds: float, config: DataConfig) -> None:
    if seconds > config.video.max_seconds:
        raise ValueError(f"{seconds:.0f} s is longer than data.video.max_seconds={config.video.max_seconds:g}")


def _list_packets(container: Any, stream: Any) -> tuple[list[Any], list[int]]:
    """Each frame's time, and the numbers of the keyframes, without decoding."""
    packets = sorted((p.pts, p.is_keyframe) for p in container.demux(stream) if p.pts is not None and not p.is_discard)
    return [time for time, _ in packets], [number for number, (_, is_key) in enumerate(packets) if is_key]


def _list_frames(container: Any, stream: Any, rate: Any, config: DataConfig) -> tuple[list[Any], list[int]]:
    """Other containers may have no times and no index, so they are decoded to be counted, and never sought in."""
    times = []
    for frame in container.decode(stream):
        times.append(frame.pts)
        _check_length(float(len(times) / rate), config)
    return times, []


def _decode(container: Any, times: list[Any], keyframes: list[int], chosen: list[int]) -> Iterator[Image.Image]:
    stream = container.streams.best("video")
    decoded = container.decode(stream)
    at = -1
    frame = None
    for number in chosen:
        if (
            keyframes
            and (keyframe := keyframes[max(0, bisect_right(keyframes, number) - 1)]) > at
            and keyframe <= number
        ):
            container.seek(times[keyframe], stream=stream)
            decoded = container.decode(stream)
        if number != at and keyframes:
            frame = next((later for later in decoded if (later.pts or 0) >= times[number]), None)
        elif number != at:
            frame = next(islice(decoded, number - at - 1, None), None)
        if frame is None:
            raise ValueError("it ends before its last frame")
        yield Image.fromarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
        at = number
