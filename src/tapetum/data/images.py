"""An image cell into RGB pixels, as a viewer would show them."""

import io
import math
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps

from tapetum.data.pages import page_numbers
from tapetum.data.pdf import is_pdf, render_page
from tapetum.data.references import describe, open_cell
from tapetum.errors import RowError, brief
from tapetum.interop.media import unwrap
from tapetum.types import PickledImage

MAX_ASPECT = 200  # Qwen's processors refuse more
_MAX_PADDED_PIXELS = 2**22
_THUMBNAIL = 320


def check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise ValueError(f"{width} x {height} pixels is more than data.max_image_pixels={max_pixels}")


def require_pixels(image: Image.Image) -> None:
    """No file is empty, but a crop may be."""
    if not image.width * image.height:
        raise ValueError(f"it is empty, with {image.width} x {image.height} pixels")


def load_image(cell: Any, folders: Sequence[Path], max_pixels: int, page: int | None = None) -> Image.Image:
    cell, _ = unwrap(cell)
    try:
        if isinstance(cell, PickledImage):
            cell = pickle.loads(cell.data)
        if isinstance(cell, Image.Image):
            return _as_shown(cell, max_pixels)
        with open_cell(cell, folders) as file:
            if is_pdf(file):
                return padded(render_page(file, page, max_pixels))
            with Image.open(file) as image:
                if page is None:
                    _require_one_picture(image)
                else:
                    image.seek(page)
                return _as_shown(image, max_pixels)
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders raises its own kinds
        raise RowError(f"cannot use the image {describe(cell)}: {brief(str(error), 400)}") from None


def _require_one_picture(image: Image.Image) -> None:
    """A camera's JPEG and a layered file hold more frames too, but a viewer shows their first alone."""
    if len(page_numbers(image)) > 1:
        raise ValueError("it has several pages, which are read only from an image column's .tif or .tiff file")
    if image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False):
        raise ValueError("it is an animation, of which only one frame would be seen. Give it as a video")


def _as_bytes(image: Image.Image) -> Image.Image:
    """Converting would clip at 255. A file does not say how many of its bits are used, so its brightest pixel does."""
    levels = np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
    black = min(0, levels.min())
    white = levels.max()
    usual = (1, 255) if image.mode == "F" else (255, 1023, 4095, 65535)
    if not black:
        white = next((top for top in usual if white <= top), white)
    grey = np.rint((levels.astype(np.float32) - black) * (255 / (float(white) - float(black) or 1))).astype(np.uint8)
    return Image.fromarray(np.where(levels == image.info.get("transparency", math.nan), np.uint8(255), grey))


def _as_shown(image: Image.Image, max_pixels: int) -> Image.Image:
    check_size(*image.size, max_pixels)  # from the header, before anything is decoded
    require_pixels(image)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _as_bytes(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
            or image
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return padded(image if image.mode == "RGB" else image.convert("RGB"))


def padded(image: Image.Image) -> Image.Image:
    if max(image.size) <= MAX_ASPECT * min(image.size):
        return image
    longest = math.isqrt(_MAX_PADDED_PIXELS * MAX_ASPECT)
    image.thumbnail((longest, longest))
    least = -(-max(image.size) // MAX_ASPECT)
    padded = Image.new("RGB", (max(image.width, least), max(image.height, least)), "white")
    padded.paste(image)
    return padded


def asked_size(
    width: int, height: int, options: Mapping[str, float], factor: int, least: float, most: float
) -> tuple[int, int]:
    """What a row's options make of a size, in whole `factor`s. `most` is a bound that they cannot lift."""
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    if {"resized_height", "resized_width"} <= options.keys():
        width = math.ceil(options["resized_width"])
        height = math.ceil(options["resized_height"])
        least = 4 * factor**2
    else:
        least = options.get("min_pixels", least)
        most = min(most, options.get("max_pixels", most))
    try:
        height, width = smart_resize(height, width, factor, int(min(least, most)), int(most))
    except (ValueError, ZeroDivisionError) as error:
        raise RowError(f"its size options cannot be met: {error}") from None
    return width, height


def thumbnail(image: Image.Image) -> bytes:
    small = image.reduce(max(1, max(image.size) // _THUMBNAIL))
    encoded = io.BytesIO()
    small.thumbnail((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BILINEAR, reducing_gap=1.0)
    small.save(encoded, "JPEG", quality=75)
    return encoded.getvalue()
