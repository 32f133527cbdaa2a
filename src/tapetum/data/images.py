"""An image cell into RGB pixels, as a viewer would show them."""

import io
from pathlib import Path
from typing import IO, Any
from urllib.request import urlopen

import numpy as np
from PIL import Image, ImageCms, ImageOps

from tapetum.errors import RowError

MAX_ASPECT = 200  # Qwen's processors refuse more
_THUMBNAIL = 320


def unwrap(cell: Any) -> Any:
    """`datasets` and verl keep the media under one of several keys."""
    while isinstance(cell, dict):
        keys = ("bytes", "image", "video", "path", "url", "image_url")
        cell = next((cell[key] for key in keys if cell.get(key) is not None), None)
    return cell


def open_cell(cell: Any, folder: Path) -> IO[bytes]:
    if isinstance(cell, bytes):
        return io.BytesIO(cell)
    if not isinstance(cell, str | Path):
        raise ValueError("expected a path, bytes or a data URL")
    text = str(cell)
    if text.startswith("data:"):
        return io.BytesIO(urlopen(text).read())
    if text.startswith(("http://", "https://")):
        raise ValueError("URLs are not fetched; download the file and give its path")
    return (folder / text.removeprefix("file://")).open("rb")


def describe(cell: Any) -> str:
    return str(cell)[:120] if isinstance(cell, str | Path) else f"given as {type(cell).__name__}"


def check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise ValueError(f"{width} x {height} pixels is more than data.max_image_pixels={max_pixels}")


def load_image(cell: Any, folder: Path, max_pixels: int) -> Image.Image:
    cell = unwrap(cell)
    try:
        if isinstance(cell, Image.Image):
            return _as_shown(cell, max_pixels)
        with open_cell(cell, folder) as file, Image.open(file) as image:
            return _as_shown(image, max_pixels)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, ImageCms.PyCMSError) as error:
        raise RowError(f"cannot use the image {describe(cell)}: {error}") from None


def _as_shown(image: Image.Image, max_pixels: int) -> Image.Image:
    check_size(*image.size, max_pixels)  # from the header, before anything is decoded
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # converting would clip at 255
        levels = np.asarray(image)
        grey = np.rint(levels.clip(0, 65535) / 257).astype(np.uint8)
        image = Image.fromarray(np.where(levels == image.info.get("transparency", -1), np.uint8(255), grey))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
            or image
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image, least = image.convert("RGB"), -(-max(image.size) // MAX_ASPECT)
    if min(image.size) < least:
        padded = Image.new("RGB", (max(image.width, least), max(image.height, least)), "white")
        padded.paste(image)
        return padded
    return image


def thumbnail(image: Image.Image) -> bytes:
    small = image.copy()
    encoded = io.BytesIO()
    small.thumbnail((_THUMBNAIL, _THUMBNAIL), reducing_gap=1.0)
    small.save(encoded, "JPEG", quality=75)
    return encoded.getvalue()
