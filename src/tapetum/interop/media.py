"""How rows store media: as paths, bytes or base64, bare or in the wrappers of `datasets`, verl and qwen-vl-utils."""

import re
from pathlib import Path
from typing import Any

from PIL import Image

from tapetum.errors import RowError, brief
from tapetum.interop.cells import parse_list

STILL = re.compile(
    r"data:(image/(?!gif)|application/pdf).*|.*\.(png|jpe?g|jfif|webp|bmp|tiff?|avif|heic|ppm|pgm|pdf)", re.I | re.S
)
CLIP = re.compile(
    r"data:video/.*|.*\.(mp4|m4v|mkv|mov|avi|webm|flv|wmv|mpe?g|m2?ts|3gp|ogv|h26[45]|hevc|y4m)", re.I | re.S
)
ENCODED_IMAGE = re.compile(
    r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR|Qk[0-3]|SUkqA|TU0AK|JVBERi0|AAAA..Z0eXB)[\w+/\s-]{24,}={0,2}\s*", re.A
)
_IMAGE_BYTES = (b"\x89PNG", b"\xff\xd8\xff", b"%PDF-")
_HOLDERS = ("bytes", "image", "video", "path", "url", "image_url", "video_url")  # as `datasets` and verl keep media
NO_OPTIONS = {*_HOLDERS, "type", "detail"}


def unwrap(cell: Any) -> tuple[Any, dict[str, Any]]:
    """The media itself, and whatever stands beside it."""
    beside: dict[str, Any] = {}
    while isinstance(cell, dict):
        beside |= {key: value for key, value in cell.items() if key not in NO_OPTIONS and value is not None}
        cell = next((cell[key] for key in _HOLDERS if cell.get(key) is not None), None)
    return cell, beside


def as_list(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):  # a list written into a CSV cell
        text = cell
        if (cell := parse_list(text)) is None and not re.search(r"""[][{}'"]""", text[1:-1]):
            cell = [name.strip() for name in text[1:-1].split(",")]  # names without quotes
        if not isinstance(cell, list):
            raise RowError(f"cannot read {brief(text)} as a list")
    items = cell if isinstance(cell, list | tuple) else [cell]
    return [item for item in items if item is not None and not (isinstance(item, str) and not item)]


def is_still(cell: Any) -> bool:
    cell, _ = unwrap(cell)
    if isinstance(cell, str | Path):
        return bool(STILL.fullmatch(str(cell)) or ENCODED_IMAGE.fullmatch(str(cell)))
    return isinstance(cell, Image.Image) or (isinstance(cell, bytes) and cell.startswith(_IMAGE_BYTES))


def is_pdf_cell(cell: Any) -> bool:
    cell, _ = unwrap(cell)
    return cell.startswith(b"%PDF-") if isinstance(cell, bytes) else str(cell).lower().endswith(".pdf")


def is_clip(cell: Any) -> bool:
    cell, _ = unwrap(cell)
    return isinstance(cell, str | Path) and bool(CLIP.fullmatch(str(cell)))


def looks_like_media(cell: Any) -> bool:
    if isinstance(cell, list):
        return any(map(looks_like_media, cell))
    if isinstance(cell, dict):
        return any(looks_like_media(cell.get(key)) for key in ("bytes", "path"))
    return (
        isinstance(cell, bytes) or is_still(cell) or is_clip(cell) or (isinstance(cell, str) and cell.endswith(".gif"))
    )
