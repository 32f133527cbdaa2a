"""ms-swift's rows and reward plugins."""

import json
import re
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from tapetum.chat.formats import is_y_first
from tapetum.chat.messages import Message
from tapetum.errors import RowError, brief
from tapetum.interop.cells import Columns, without
from tapetum.interop.media import is_still
from tapetum.types import RowImage
from tapetum.utils.user_code import provide_module

_MARKER = re.compile(r"<bbox>|<ref-object>")
_TAGGED_IMAGE = re.compile(r"<img>([^<>]+)</img>")
_MEDIA_MARKER = re.compile(r"<(?:image|video)[ _]?\d{0,6}>")


def turns(turn: Message) -> list[Message]:
    """A question and its reply as one item. The Cauldron and FineVision have those too."""
    asking = next((key for key in ("human", "user") if key in turn), None)
    if asking is None or "role" in turn or "from" in turn:
        return [turn]
    reply = without(turn, asking, "assistant") | {"role": "assistant", "content": turn.get("assistant")}
    question = {"role": "user", "content": turn[asking]}
    return [question, reply] if "assistant" in turn else [without(turn, asking) | question]


def with_tagged_images(conversation: list[Message]) -> list[Message]:
    """A question may hold an image's path between tags, as the first Qwen-VL's files do too."""
    return list(map(_with_tags_as_parts, conversation))


def _with_tags_as_parts(turn: Message) -> Message:
    if turn["role"] != "user" or not isinstance(turn["content"], str):
        return turn
    pieces = _TAGGED_IMAGE.split(turn["content"])
    if len(pieces) == 1 or not all(is_still(cell) or cell.startswith("http") for cell in pieces[1::2]):
        return turn
    parts = [{"type": kind, kind: piece} for kind, piece in zip(cycle(("text", "image")), pieces, strict=False)]
    return {**turn, "content": [part for part in parts if part[part["type"]]]}


def with_text(turn: Message, text: str) -> Message:
    """The turn with other words. Where those have no marker of their own, its media and markers go first."""
    parts = turn["content"] if isinstance(turn["content"], list) else [turn["content"]]
    parts = [part.get("text") if isinstance(part, dict) and part.get("text") is not None else part for part in parts]
    media = [part for part in parts if isinstance(part, dict)]
    if not _MEDIA_MARKER.search(text):
        text = "".join(_MEDIA_MARKER.findall("".join(part for part in parts if isinstance(part, str)))) + text
    elif media:  # they are in place already, or mark a place as its markers do
        text = _MEDIA_MARKER.sub("", text)
    return {**turn, "content": [*media, {"type": "text", "text": text}]}


def declared_objects(row: Columns) -> dict[str, Any] | None:
    cell = row.get("objects")
    return row.take("boxes", "objects") if isinstance(cell, dict) and isinstance(cell.get("bbox"), list) else None


class Objects:
    """Fills `<bbox>` and `<ref-object>` in the order of the text. Boxes come out as the model's family writes them."""

    def __init__(self, declared: dict[str, Any], images: Sequence[RowImage]) -> None:
        self.declared = declared
        self.images = images
        self._names = iter(declared.get("ref") or ())
        self._boxes = enumerate(declared["bbox"])

    def fill(self, text: str) -> str:
        try:
            return _MARKER.sub(lambda marker: self._box(marker) if marker[0] == "<bbox>" else next(self._names), text)
        except (StopIteration, LookupError, TypeError, ValueError):
            raise RowError(
                f"its <bbox> and <ref-object> markers do not match its images and objects: {brief(self.declared)}"
            ) from None

    def _box(self, marker: re.Match[str]) -> str:
        number, box = next(self._boxes)
        owners = self.declared.get("image_id")
        image = self.images[owners[number] if owners else 0]
        size = {"real": image.size, "norm1": (1, 1)}[self.declared.get("bbox_type") or "real"]
        scaled = [round(value * image.extent[axis % 2] / size[axis % 2]) for axis, value in enumerate(box)]
        swap = is_y_first(marker.string, marker.start())
        return json.dumps([scaled[place ^ swap] for place in range(len(scaled))])


class ORM:
    """The base of its reward classes."""

    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


_PLUGIN = {"ORM": ORM, "AsyncORM": ORM, "orms": {}, "rm_plugins": {}}


def provide_swift() -> None:
    for name in ("swift.plugin", "swift.plugin.orm", "swift.rewards", "swift.rewards.orm"):
        provide_module(name, **_PLUGIN)
    provide_module("swift.utils")


def is_plugin(function: Any) -> bool:
    return any(base.__name__ in ("ORM", "AsyncORM") for base in type(function).__mro__)
