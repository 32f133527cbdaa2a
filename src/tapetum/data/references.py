"""A row's cells that name or hold images and clips, with the options that qwen-vl-utils reads beside them."""

import base64
import io
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote
from urllib.request import urlopen

from tapetum.errors import RowError, brief
from tapetum.interop.media import ENCODED_IMAGE, NO_OPTIONS, looks_like_media, unwrap

_SIZES = {"min_pixels", "max_pixels", "resized_height", "resized_width"}
_FRAMES = {
    "total_pixels",
    "fps",
    "nframes",
    "min_frames",
    "max_frames",
    "video_start",
    "video_end",
    "sample_fps",
    "raw_fps",
}
KNOWN_OPTIONS = {"image": _SIZES, "video": _SIZES | _FRAMES}


@dataclass(frozen=True)
class MediaRef:
    kind: str  # image or video
    cell: Any  # a path, bytes, a data URL, base64 or a PIL image; or a list of those, for frames
    folders: tuple[Path, ...] = (Path(),)  # where a relative path is looked for
    options: dict[str, float] = field(default_factory=dict)
    page: int | None = None  # of a file that has several


def read_options(kind: str, given: dict[str, Any]) -> tuple[dict[str, float], list[str]]:
    """Those that are known, as numbers, and the names of the others."""
    options = {}
    for key in KNOWN_OPTIONS[kind] & given.keys():
        try:
            options[key] = float(given[key])
        except (TypeError, ValueError, OverflowError):
            options[key] = math.nan
        may_be_zero = key in ("video_start", "min_pixels", "min_frames")
        if not 0 <= options[key] < 2**62 or not (options[key] or may_be_zero):
            raise RowError(f"the {kind}'s {key} must be a positive number, not {brief(given[key])}")
    if {"fps", "nframes"} <= options.keys():
        raise RowError("a video takes fps or nframes, not both")
    return options, [str(key) for key in given.keys() - options.keys() - NO_OPTIONS]


def locate(name: str | Path, folders: Sequence[Path]) -> Path:
    """In the first of the folders that holds it. Windows' separators and a URL's escapes are tried too."""
    text = os.path.expanduser(str(name).removeprefix("file://"))
    spellings = [text, text.replace("\\", "/"), unquote(text)]
    found = (folder / spelling for spelling in spellings for folder in folders if os.path.exists(folder / spelling))
    return next(found, folders[0] / text)


def open_cell(cell: Any, folders: Sequence[Path], advice: str = "data.media_root says where paths start") -> IO[bytes]:
    if isinstance(cell, bytes):
        return io.BytesIO(cell)
    if not isinstance(cell, str | Path):
        raise ValueError("expected a path, bytes or a data URL")
    text = str(cell)
    if text.startswith("data:"):
        return io.BytesIO(urlopen(text).read())
    if text.startswith(("http://", "https://")):
        raise ValueError("URLs are not fetched; download the file and give its path")
    if ENCODED_IMAGE.fullmatch(text) and not os.path.exists(text):
        return io.BytesIO(base64.b64decode(text + "==", altchars=b"-_"))
    path = locate(text, folders)
    if not os.path.isfile(path):
        places = " or ".join(str(folder.absolute()) for folder in folders)
        raise ValueError(f"there is no such file in {places}. {advice}")
    return path.open("rb")


def stored_form(reference: MediaRef) -> str | bytes | None:
    """A path that opens from any folder, or a file's bytes. None for anything else, such as a PIL image."""
    cell = reference.cell if reference.page is None else None
    if (
        isinstance(cell, str | Path)
        and len(str(cell)) < 4096
        and os.path.isfile(path := locate(cell, reference.folders))
    ):
        return str(path.absolute())
    return cell if isinstance(cell, bytes) else None


def describe(cell: Any) -> str:
    return brief(str(cell)) if isinstance(cell, str | Path) else f"given as {type(cell).__name__}"


def holds_media(cell: Any, folders: Sequence[Path]) -> bool:
    """Whether it is media, or names a file that is. An id such as `0042.jpg` may only look like one."""
    if isinstance(cell, list):
        return any(holds_media(item, folders) for item in cell)
    if not looks_like_media(cell):
        return False
    bare, _ = unwrap(cell)
    is_name = isinstance(bare, str | Path) and not re.match("data:|https?:", str(bare))
    return not is_name or bool(ENCODED_IMAGE.fullmatch(str(bare))) or os.path.exists(locate(bare, folders))


def same_media(one: Any, other: Any, folders: Sequence[Path]) -> bool:
    """Whether two cells hold the same file, each by its name or by its bytes."""
    one, other = unwrap(one)[0], unwrap(other)[0]
    if one is other or (type(one) is type(other) and one == other):
        return True
    try:
        with open_cell(one, folders) as first, open_cell(other, folders) as second:
            return first.read() == second.read()
    except (OSError, ValueError):
        return False
