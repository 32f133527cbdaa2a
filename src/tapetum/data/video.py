"""A clip's frames, sampled once, with their places in the source."""

from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tapetum.config.schema import DataConfig
from tapetum.data.images import check_size, describe, load_image, open_cell, unwrap
from tapetum.errors import RowError
from tapetum.types import Array

MAX_CLIP_PIXELS = 2**30  # over all sampled frames
_LOCAL_ONLY = {"protocol_whitelist": "file"}  # a playlist could otherwise name URLs


class Clip(NamedTuple):
    frames: Array  # [frames, height, width, 3]
    indices: list[int]  # a frame's time is its index over `fps`
    fps: float
    length: int  # of the source, in frames


def _choose(total: int, wanted: float, config: DataConfig) -> list[int]:
    """Evenly spread, and an even number of them, since a patch spans two frames."""
    count = max(2, min(max(4, int(wanted)), total, config.video.max_frames) // 2 * 2)
    return np.linspace(0, total - 1, count).round().astype(int).tolist()


def _check(frames: int, width: int, height: int, config: DataConfig) -> None:
    check_size(width, height, config.max_image_pixels)
    if frames * width * height > MAX_CLIP_PIXELS:
        raise ValueError(f"{frames} frames of {width} x {height} is over 2^30 pixels; lower data.video.max_frames")


def load_video(cell: Any, folder: Path, config: DataConfig) -> Clip:
    cell = unwrap(cell)
    try:
        if isinstance(cell, list):
            return _from_frames(cell, folder, config)
        with open_cell(cell, folder) as file:
            return _decode(file, config)
    except (OSError, ValueError) as error:
        raise RowError(f"cannot use the video {describe(cell)}: {error}") from None


def _decode(file: Any, config: DataConfig) -> Clip:
    import av

    try:
        with av.open(file, "r", options=_LOCAL_ONLY) as container:
            return _from_file(container, config)
    except av.FFmpegError as error:
        raise ValueError(str(error)) from error


def _from_frames(cells: list[Any], folder: Path, config: DataConfig) -> Clip:
    """The frames are taken to be `data.video.fps` apart. An odd last one is repeated."""
    if not cells:
        raise ValueError("it has no frames")
    indices = [min(index, len(cells) - 1) for index in range(len(cells) + len(cells) % 2)]
    length = len(indices)
    if length > config.video.max_frames:
        indices = _choose(len(cells), len(cells), config)
        length = len(cells)
    frames = []
    for index in indices:
        frames.append(load_image(cells[index], folder, config.max_image_pixels))
        _check(len(indices), *frames[-1].size, config)
        if frames[-1].size != frames[0].size:
            raise ValueError("its frames differ in size")
    return Clip(np.stack([np.asarray(frame) for frame in frames]), indices, config.video.fps, length)


def _from_file(container: Any, config: DataConfig) -> Clip:
    if not container.streams.video:
        raise ValueError("it has no video stream")
    stream = container.streams.video[0]
    if (seconds := (container.duration or 0) / 1e6) > config.video.max_seconds:
        raise ValueError(f"{seconds:.0f} s is longer than data.video.max_seconds={config.video.max_seconds:g}")
    packets = sorted((p.pts, p.is_keyframe) for p in container.demux(stream) if p.pts is not None and not p.is_discard)
    rate = stream.average_rate or stream.guessed_rate
    if not packets or not rate:
        raise ValueError("it has no timed frames")
    # By presentation time, which stays right where the frame rate varies.
    places = [round((time - packets[0][0]) * stream.time_base * rate) for time, _ in packets]
    chosen = _choose(len(packets), (places[-1] + 1) / rate * config.video.fps, config)
    _check(len(chosen), stream.width, stream.height, config)
    keyframes = [number for number, (_, key) in enumerate(packets) if key]
    frames: list[Array] = []
    decoded: Iterator[Any] = iter(())
    at = -1
    frame = None
    for number in chosen:
        keyframe = keyframes[bisect_right(keyframes, number) - 1] if keyframes and keyframes[0] <= number else 0
        if keyframe > at:
            container.seek(packets[keyframe][0], stream=stream)
            decoded = container.decode(stream)
        if number != at:
            frame = next((later for later in decoded if (later.pts or 0) >= packets[number][0]), None)
        if frame is None:
            raise ValueError("it ends before its last frame")
        frames.append(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
        at = number
    return Clip(np.stack(frames), [places[number] for number in chosen], float(rate), places[-1] + 1)
