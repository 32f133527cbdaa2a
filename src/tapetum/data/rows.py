"""A row in verl's, EasyR1's or TRL's convention into chat messages, media references and an answer."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from PIL import Image

from tapetum.config.schema import DataConfig
from tapetum.errors import RowError, UserError
from tapetum.types import Task

_USUAL_NAMES = {
    "prompt": ["prompt", "problem", "question"],
    "images": ["images", "image"],
    "videos": ["videos", "video"],
    "answer": ["answer", "reward_model.ground_truth", "solution", "ground_truth"],
    "response": ["response"],
}
_MARKER = re.compile(r"<(image|video)[ _]?(\d{0,6})>")
_MEDIA_NAME = re.compile(r"data:(image|video)/.*|.*\.(png|jpe?g|webp|bmp|gif|tiff?|mp4|mkv|mov|avi|webm)", re.I | re.S)


@dataclass(frozen=True)
class Row:
    messages: list[dict[str, Any]]  # each content is a list of parts
    media: list[tuple[str, Any]]  # "image" or "video" with its cell, in the order of the parts
    folder: Path
    task: Task


def _cell(values: dict[str, Any], name: str) -> Any:
    """By name in any letter case. A dot reaches into a nested column."""
    if name in values:
        return values[name]
    for column, value in values.items():
        column = str(column).strip().lower()
        wanted = name.lower()
        if column == wanted:
            return value
        if isinstance(value, dict) and wanted.startswith(f"{column}."):
            return _cell(value, name[len(column) + 1 :])
    return None


def find(values: dict[str, Any], role: str, config: DataConfig) -> Any:
    """The first cell for this role that holds something."""
    chosen = getattr(config.columns, role, None)
    cells = (_cell(values, name) for name in (_USUAL_NAMES[role] if chosen is None else [chosen]))
    return next((cell for cell in cells if cell is not None and not (isinstance(cell, list) and not cell)), None)


def _looks_like_media(cell: Any) -> bool:
    if isinstance(cell, list):
        return any(map(_looks_like_media, cell))
    if isinstance(cell, dict):
        return any(_looks_like_media(cell.get(key)) for key in ("bytes", "path"))
    return isinstance(cell, Image.Image | bytes) or (isinstance(cell, str) and bool(_MEDIA_NAME.fullmatch(cell)))


def _as_list(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):  # a list written into a CSV cell
        try:
            cell = yaml.safe_load(cell)
        except yaml.YAMLError:
            raise RowError(f"cannot read {cell[:80]} as a list") from None
    return [item for item in (cell if isinstance(cell, list | tuple) else [cell]) if item is not None and item != ""]


def _parts(content: Any) -> list[dict[str, Any]]:
    """Arrow gives every part the keys of all the others, as nulls."""
    parts = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, str):
            part = {"text": part}
        if not isinstance(part, dict):
            raise RowError(f"a message's content must be text or a list of parts, not {type(part).__name__}")
        part = {key: value for key, value in part.items() if value is not None}
        kind = str(part.get("type") or next((k for k in ("image", "video") if k in part), "text")).removesuffix("_url")
        if kind == "text" and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": part["text"]})
        elif kind in ("image", "video"):
            inline = next((part[key] for key in (kind, f"{kind}_url", "url", "path") if key in part), None)
            parts.append({"type": kind, "cell": inline})
        else:
            raise RowError(f"a message has a part of type {kind} with the keys {sorted(part)}, which cannot be used")
    return parts


def _cut_at_markers(part: dict[str, Any]) -> list[dict[str, Any]]:
    if part["type"] != "text":
        return [part]
    pieces = _MARKER.split(part["text"])
    parts = []
    for start in range(0, len(pieces), 3):
        text, *marker = pieces[start : start + 3]
        parts += [{"type": "text", "text": text}] * bool(text)
        parts += [{"type": marker[0], "cell": None, "number": marker[1]}] if marker else []
    return parts


def _place(kind: str, cells: list[Any], messages: list[dict[str, Any]]) -> None:
    slots = [
        part for message in messages for part in message["content"] if part["type"] == kind and part["cell"] is None
    ]
    if not slots:
        first = next((message for message in messages if message["role"] == "user"), messages[-1])
        first["content"][:0] = [{"type": kind, "cell": cell} for cell in cells]
        return
    in_turn = iter(range(len(slots)))
    wanted = [int(slot["number"]) - 1 if slot.get("number") else next(in_turn) for slot in slots]
    if set(wanted) != set(range(len(cells))):
        markers = " ".join(f"<{kind}{slot.get('number', '')}>" for slot in slots[:8])
        raise RowError(
            f"the prompt has {len(slots)} {kind} marker(s) ({markers}), and the row has {len(cells)} {kind}(s)"
        )
    for slot, index in zip(slots, wanted, strict=True):
        slot["cell"] = cells[index]


class RowReader:
    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.template = None
        if (text := config.template) is not None:
            try:
                source = text if "{{" in text else Path(text).read_text("utf-8-sig")
                self.template = ImmutableSandboxedEnvironment(undefined=StrictUndefined).from_string(source)
            except (OSError, ValueError, TemplateError) as error:
                raise UserError(
                    f"data.template must be a Jinja file, or text with {{{{ content }}}}: {error}"
                ) from error

    def __call__(self, values: dict[str, Any], folder: Path) -> Row:
        prompt = find(values, "prompt", self.config)
        if prompt is None:
            names = self.config.columns.prompt or ", ".join(_USUAL_NAMES["prompt"])
            raise RowError(f"no text under {names}; the columns are {list(values)}. Set data.columns.prompt.")
        messages = self._messages(prompt, values)
        for kind in ("video", "image"):
            _place(kind, _as_list(find(values, f"{kind}s", self.config)), messages)
        media = [(p["type"], p["cell"]) for message in messages for p in message["content"] if p["type"] != "text"]
        if not media:
            self._refuse_overlooked_media(values, prompt)
        for message in messages:
            message["content"] = [p if p["type"] == "text" else {"type": p["type"]} for p in message["content"]]
        return Row(messages, media, folder, Task(prompt, find(values, "answer", self.config), values))

    def _messages(self, prompt: Any, values: dict[str, Any]) -> list[dict[str, Any]]:
        turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
        if not all(isinstance(turn, dict) and isinstance(turn.get("role"), str) for turn in turns):
            raise RowError("a prompt must be text, or a list of messages that each have a role and content")
        messages = [{"role": turn["role"], "content": _parts(turn.get("content"))} for turn in turns]
        if messages[-1]["role"] == "assistant":
            raise RowError("the prompt ends with an assistant message, so it would hold its own answer")
        if self.template is not None:
            parts = messages[-1]["content"]
            if not any(part["type"] == "text" for part in parts):
                parts.append({"type": "text", "text": ""})
            last = next(part for part in reversed(parts) if part["type"] == "text")
            try:
                last["text"] = self.template.render({**values, "content": last["text"]})
            except (TemplateError, TypeError) as error:
                raise RowError(f"data.template: {error}") from None
        for message in messages:
            message["content"] = [piece for part in message["content"] for piece in _cut_at_markers(part)]
        if self.config.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": _parts(self.config.system_prompt)})
        return messages

    def _refuse_overlooked_media(self, values: dict[str, Any], prompt: Any) -> None:
        named = {str(column).strip().lower() for column in values}
        if self.config.columns.images is not None or named & {*_USUAL_NAMES["images"], *_USUAL_NAMES["videos"]}:
            return
        answer = find(values, "answer", self.config)
        for column, cell in values.items():
            if cell is not prompt and cell is not answer and _looks_like_media(cell):
                raise RowError(
                    f"the column {column} seems to hold media. Set data.columns.images={column} (or .videos) to use "
                    "it, or data.columns.images='' to train on the text alone."
                )
