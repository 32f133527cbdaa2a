"""What an environment or a tool returns, as the parts of a message."""

import pickle
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import BaseModel

from tapetum.data.images import require_pixels
from tapetum.data.references import describe, open_cell, read_options
from tapetum.errors import RowError, UserError, brief
from tapetum.interop.media import is_pdf_cell, is_still, unwrap
from tapetum.types import PickledImage

Part = dict[str, Any]  # {"type": "text", "text": ...} or {"type": "image", "image": ..., "options": ...}


class Nonsense(UserError):
    """An environment broke its contract."""


def _is_image(value: Any) -> bool:
    is_frame = (
        isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (3, 4)
    )
    return is_frame or (isinstance(value, Image.Image | bytes) and is_still(value) and not is_pdf_cell(value))


def _text_part(text: str) -> Part:
    return {"type": "text", "text": str.__str__(text)}  # str() would give an enum's name


def _as_it_is_now(cell: Any) -> PickledImage | bytes:
    """A file is read at once, since the next call may write over it."""
    if isinstance(cell, np.ndarray):
        cell = Image.fromarray(cell)
    if isinstance(cell, Image.Image):
        require_pixels(cell)
        return PickledImage(pickle.dumps(cell.copy()))  # free of whatever file or subclass would not travel
    with open_cell(cell, [Path()], "Return the image itself or its full path") as file:
        return file.read()


def _image_part(value: Any) -> Part:
    cell, beside = unwrap(value)
    try:
        return {"type": "image", "image": _as_it_is_now(cell), "options": read_options("image", beside)[0]}
    except (ValueError, TypeError, OSError, AssertionError, RowError) as error:
        cause = str(error) or "its file was closed before load() read it"  # Pillow only asserts that
        raise Nonsense(f"cannot use the image {describe(cell)}: {cause}") from None


def _described(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"this {type(value).__name__} of {value.dtype} and shape {tuple(value.shape)}"
    return brief(value)


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def observation_parts(observation: Any) -> list[Part]:
    """They hold none of the user's classes, which the trainer could not import."""
    parts = []
    for item in _items(observation):
        kind = item.get("type") if isinstance(item, dict) else None
        if isinstance(item, str):
            parts.append(_text_part(item))
        elif kind == "text" and isinstance(item.get("text"), str):
            parts.append(_text_part(item["text"]))
        elif _is_image(item) or kind in ("image", "image_url"):
            parts.append(_image_part(item))
        else:
            raise Nonsense(
                f"an observation must be text, an image, a list of those or content blocks, not {_described(item)}"
            )
    return parts


def _is_shown(item: Any) -> bool:
    """As itself, and not as Python would print it."""
    return _is_image(item) or (isinstance(item, dict) and item.get("type") in ("text", "image", "image_url"))


def _fields(value: Any) -> Any:
    return (
        vars(value) if isinstance(value, BaseModel) or (is_dataclass(value) and hasattr(value, "__dict__")) else value
    )


def _holds_an_image(value: Any) -> bool:
    value = _fields(value)
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_an_image, value.values() if isinstance(value, dict) else value))
    return _is_image(value)


def _with_images_apart(value: Any) -> list[Any]:
    """However deep they lie. An object's images follow the rest of it."""
    if _is_shown(value) or not _holds_an_image(value):
        return [value]
    if not isinstance(fields := _fields(value), dict):
        return [item for one in value for item in _with_images_apart(one)]
    rest = {key: one for key, one in fields.items() if not _holds_an_image(one)}
    images = [item for key, one in fields.items() if key not in rest for item in _with_images_apart(one)]
    return [rest, *images] if rest else images


def result_parts(result: Any) -> list[Part]:
    """A tool may also return any other value, which is shown as text."""
    items = [item for one in _items(result) for item in _with_images_apart(one)]
    if not any(map(_is_shown, items)):
        items = [result]
    return observation_parts([item if isinstance(item, str) or _is_shown(item) else str(item) for item in items])
