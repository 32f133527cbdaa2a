"""What an environment or a tool returns, as the parts of a message."""

import pickle
from typing import Any

import numpy as np
from PIL import Image

from tapetum.errors import brief
from tapetum.types import PickledImage

Part = dict[str, Any]  # {"type": "text", "text": ...} or {"type": "image", "image": ...}
_CELLS = ("image", "image_url", "url", "path")


class Nonsense(Exception):
    """An environment broke its contract."""


def _is_image(value: Any) -> bool:
    is_frame = (
        isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (3, 4)
    )
    return is_frame or isinstance(value, Image.Image)


def _image_part(value: Any) -> Part:
    if isinstance(value, np.ndarray):
        value = Image.fromarray(value)
    if isinstance(value, Image.Image):  # a copy is free of whatever file or subclass would not travel to the trainer
        value = PickledImage(pickle.dumps(value.copy()))
    return {"type": "image", "image": value}


def observation_parts(observation: Any) -> list[Part]:
    parts = []
    for item in observation if isinstance(observation, list | tuple) else [observation]:
        kind = item.get("type") if isinstance(item, dict) else None
        if isinstance(item, str):
            parts.append({"type": "text", "text": str(item)})
        elif _is_image(item):
            parts.append(_image_part(item))
        elif kind == "text" and isinstance(item.get("text"), str):
            parts.append({"type": "text", "text": item["text"]})
        elif (
            kind in ("image", "image_url") and (cell := next((item[k] for k in _CELLS if k in item), None)) is not None
        ):
            parts.append(_image_part(cell))
        else:
            raise Nonsense(
                f"an observation must be text, an image, a list of those or content blocks, not {brief(item)}"
            )
    return parts


def result_parts(result: Any) -> list[Part]:
    """A tool may also return any other value, which is shown as text."""
    items = result if isinstance(result, list | tuple) else [result]
    if any(
        _is_image(item) or (isinstance(item, dict) and item.get("type") in ("text", "image", "image_url"))
        for item in items
    ):
        return observation_parts(items)
    return [{"type": "text", "text": str(result)}]
