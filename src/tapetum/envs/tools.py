"""Functions as tools, and the built-in one that zooms."""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date
from enum import Enum
from functools import partial
from typing import Any, NamedTuple, cast, get_args

from PIL import Image
from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

from tapetum.data.images import load_image
from tapetum.data.references import MediaRef


class PromptImage(NamedTuple):
    reference: MediaRef
    seen_size: tuple[int, int]  # after the processor's resizing


def is_a_function(tool: Any) -> bool:
    return callable(tool) and (isinstance(tool, type | partial) or inspect.isroutine(inspect.unwrap(tool)))


def function_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """TRL's, from type hints and a Google docstring. A function that lacks them is described by its signature."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    if isinstance(function, partial):
        by_place = list(inspect.signature(function.func).parameters)[: len(function.args)]
        return _without(function_schema(function.func), [*by_place, *function.keywords])
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        function = inspect.unwrap(function)  # as from functools.cache
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException):
        parameters = TypeAdapter(cast(Any, function)).json_schema()
    described = {"name": function.__name__, "description": inspect.getdoc(function) or "", "parameters": parameters}
    return {"type": "function", "function": described}


def as_declared(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """A call has only JSON, where the function may ask for models, dataclasses, enums or dates."""
    declared = dict(arguments)
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if declared.get(name) is not None and _is_more_than_json(parameter.annotation):
            declared[name] = TypeAdapter(parameter.annotation).validate_python(declared[name])
        elif name not in declared and isinstance(field := parameter.default, FieldInfo):
            if field.is_required():
                raise ValueError(f"the argument {name} is missing")
            declared[name] = field.get_default(call_default_factory=True)
    return declared


def _is_more_than_json(hint: Any) -> bool:
    if get_args(hint):
        return any(map(_is_more_than_json, get_args(hint)))
    return isinstance(hint, type) and (is_dataclass(hint) or issubclass(hint, BaseModel | Enum | date))


def _without(schema: dict[str, Any], fixed: list[str]) -> dict[str, Any]:
    parameters = schema["function"]["parameters"]
    for name in fixed:
        parameters["properties"].pop(name, None)
        with suppress(KeyError, ValueError):
            parameters["required"].remove(name)
    return schema


def zoom_schema(in_pixels: bool) -> dict[str, Any]:
    units = "in pixels" if in_pixels else "from 0 to 1000 across the image"
    properties = {
        "bbox_2d": {"type": "array", "items": {"type": "number"}, "description": f"x1, y1, x2, y2, {units}"},
        "label": {"type": "string", "description": "what the region shows"},
        "img_idx": {"type": "integer", "description": "which of the question's images, from 0"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["bbox_2d"]}
    description = "Zoom in on a region of the image, to see it at full resolution."
    return {
        "type": "function",
        "function": {"name": "image_zoom_in_tool", "description": description, "parameters": parameters},
    }


def zoom(
    images: list[PromptImage], in_pixels: bool, max_pixels: int, bbox_2d: list[float], label: str = "", img_idx: int = 0
) -> Image.Image:
    """Crops the original. The box is in the coordinates that the model's family writes."""
    if img_idx not in range(len(images)):
        raise ValueError(f"there is no image {img_idx}; the question has {len(images)}")
    if not isinstance(bbox_2d, list) or len(bbox_2d) != 4:
        raise ValueError("bbox_2d must be four numbers: x1, y1, x2, y2")
    reference, seen_size = images[img_idx]
    original = load_image(reference.cell, reference.folders, max_pixels, reference.page)
    extents = (seen_size if in_pixels else (1000, 1000)) * 2
    x1, y1, x2, y2 = (
        min(max(float(value), 0), extent) * size / extent
        for value, extent, size in zip(bbox_2d, extents, original.size * 2, strict=True)
    )
    if not (x1 < x2 and y1 < y2):
        raise ValueError(f"the box {bbox_2d} holds nothing of the image")
    return original.crop((math.floor(x1), math.floor(y1), math.ceil(x2), math.ceil(y2)))
