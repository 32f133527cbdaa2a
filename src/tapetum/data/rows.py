"""A row in any peer's convention into chat messages, media references and an answer."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from PIL.Image import Image

from tapetum.config.data import DataConfig
from tapetum.data.cells import USUAL_NAMES, cell_named, find, find_column, parse_list, without_nulls
from tapetum.data.messages import Message, chat_messages, content_parts, read_turns, text_of, tool_schemas
from tapetum.data.pages import pages_of
from tapetum.data.references import (
    KNOWN_OPTIONS,
    MediaRef,
    as_list,
    holds_media,
    is_clip,
    is_still,
    looks_like_media,
    read_options,
    same_media,
    unwrap,
)
from tapetum.errors import RowError, UserError, brief
from tapetum.types import Task

_MARKER = re.compile(r"<(image|video)[ _]?(\d{0,6})>")
_NUMBERED_COLUMN = re.compile(r"image[ _]?(\d{1,3})")
_CONVERSATION_COLUMNS = ("messages", "conversations", "conversation", "query")  # beside which `system` is a message


@dataclass(frozen=True)
class Row:
    messages: list[Message]  # each content is a list of parts
    media: list[MediaRef]  # in the order of the parts
    task: Task
    tools: list[dict[str, Any]] = field(default_factory=list)


def read_task(values: dict[str, Any], config: DataConfig) -> Task:
    """A final assistant message is no part of the prompt. It is the answer, unless a column has one."""
    prompt = find(values, "prompt", config)
    answer = find(values, "answer", config)
    turns = "" if prompt is None else read_turns(prompt)
    while isinstance(turns, list) and turns and turns[-1]["role"] == "assistant":
        *turns, reply = turns
        if answer is None:
            answer = text_of(chat_messages([reply])[0]) or None
    return Task(turns, answer, values)


def _conversation(values: dict[str, Any], config: DataConfig) -> list[Message]:
    """With its replies. A response column is the last of them, unless the messages end with one."""
    prompt = read_turns(find(values, "prompt", config))
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    response = find(values, "response", config)
    if response is not None and turns[-1]["role"] != "assistant":
        reply = read_turns(response) if _spells_turns(response) else _as_text(response)
        return [*turns, *([{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply)]
    return turns


def _spells_turns(cell: Any) -> bool:
    if isinstance(cell, list):
        return all(isinstance(item, dict) and item.keys() & {"role", "from"} for item in cell)
    return isinstance(cell, str) and bool(re.match(r"""\s*\[\s*\{\s*['"](role|from)['"]""", cell))


def _as_text(cell: Any) -> str:
    return cell if isinstance(cell, str) else json.dumps(without_nulls(cell), ensure_ascii=False, default=str)


def _history(values: dict[str, Any]) -> list[Message]:
    """ms-swift's earlier turns beside `query`, as pairs."""
    pairs = cell_named(values, "history") or []
    pairs = parse_list(pairs) if isinstance(pairs, str) else pairs
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise RowError("history must be a list of [query, response] pairs")
    turns = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return chat_messages(turns)


class RowReader:
    """With `replies`, a row's messages go on to the last reply that supervised training is to learn."""

    def __init__(self, config: DataConfig, needs_prompt: bool = True, replies: bool = False) -> None:
        self.needs_prompt = needs_prompt  # an environment may give it
        self.replies = replies
        self.config = config
        self.template_text = None
        self.template = None
        if (text := config.template) is not None:
            try:
                self.template_text = text if "{{" in text else Path(text).read_text("utf-8-sig")
                self.template = ImmutableSandboxedEnvironment(undefined=StrictUndefined).from_string(self.template_text)
            except (OSError, ValueError, TemplateError) as error:
                raise UserError(
                    f"data.template must be a Jinja file, or text with {{{{ content }}}}: {error}"
                ) from error
        self.root = None if config.media_root is None else Path(config.media_root).expanduser()
        if self.root is not None and not self.root.is_dir():
            raise UserError(f"data.media_root: there is no folder {self.root}")

    def __call__(self, values: dict[str, Any], folder: Path) -> Row:
        try:
            return self._read(values, (folder, Path()) if self.root is None else (self.root, folder))
        except RecursionError:
            raise RowError("it is nested too deeply") from None

    def _read(self, values: dict[str, Any], folders: tuple[Path, ...]) -> Row:
        column, prompt = find_column(values, "prompt", self.config)
        if column is None and self.needs_prompt:
            names = self.config.columns.prompt or ", ".join(USUAL_NAMES["prompt"])
            raise RowError(f"no text under {names}; the columns are {_names(values)}. Set data.columns.prompt.")
        task = read_task(values, self.config)
        if isinstance(task.prompt, list) and not task.prompt:
            raise RowError("the prompt has no message before the assistant's")
        system = cell_named(values, "system") if column in _CONVERSATION_COLUMNS else None
        messages = _history(values) if column == "query" else []
        messages += chat_messages(_conversation(values, self.config) if self.replies else task.prompt)
        self._rewrite(messages, values, system if isinstance(system, str) and system else self.config.system_prompt)
        cells, used = self._media_cells(values, messages)
        for kind in ("video", "image"):
            self._place(kind, cells[kind], messages, folders)
        media: list[MediaRef] = []
        for message in messages:
            content = []
            for part in message["content"]:
                pages = [] if part["type"] == "text" else pages_of(self._reference(part, folders))
                content += [{"type": page.kind} for page in pages] or [part]
                media += pages
            message["content"] = content
        used += [prompt, task.answer, find(values, "response", self.config)]
        self._check_for_unused_media(values, used, media, folders)
        return Row(messages, media, task, tool_schemas(cell_named(values, "tools")))

    def _rewrite(self, messages: list[Message], values: dict[str, Any], system: str | None) -> None:
        """Apply the template, cut the text at its markers, and add the system message."""
        if self.template is not None:
            asked = [message for message in messages if message["role"] == "user" or not self.replies] or messages
            parts = asked[-1]["content"]
            if not any(part["type"] == "text" for part in parts):
                parts.append({"type": "text", "text": ""})
            last = next(part for part in reversed(parts) if part["type"] == "text")
            try:
                last["text"] = self.template.render({**values, "content": last["text"]})
            except Exception as error:  # a template may do any arithmetic on the row
                raise RowError(f"data.template: {brief(str(error), 300)}") from None
        for message in messages:
            message["content"] = [piece for part in message["content"] for piece in _cut_at_markers(part)]
        if system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": content_parts(system)})

    def _media_cells(
        self, values: dict[str, Any], messages: list[Message]
    ) -> tuple[dict[str, dict[int, Any]], list[Any]]:
        """Each kind's cells by their numbers, and the columns' own values. A file's name can overrule its column."""
        used = [find(values, role, self.config) for role in ("images", "videos")]
        if used[0] is None and self.config.columns.images is None:
            numbered = _numbered_images(values)
            if numbered and used[1] is None:
                return {"image": numbered, "video": {}}, list(numbered.values())
            used += numbered.values()
            images = list(numbered.values())
        else:
            images = as_list(used[0])
        videos = [] if used[1] is used[0] else as_list(used[1])
        video_slots = len(_slots("video", messages))
        if videos and all(map(is_still, videos)) and len(videos) != video_slots:
            if len(videos) > 1:
                videos = [videos]  # the frames of one clip
            elif not video_slots:
                images, videos = [*images, *videos], []
        if any(map(is_clip, images)):
            videos += filter(is_clip, images)
            images = [cell for cell in images if not is_clip(cell)]
            for slot in [] if images else _slots("image", messages):  # LLaVA-Video marks a clip as an image
                slot["type"] = "video"
        elif videos and not images and not video_slots:
            for slot in _slots("image", messages):
                slot["type"] = "video"
        return {"image": dict(enumerate(images, 1)), "video": dict(enumerate(videos, 1))}, used

    def _place(self, kind: str, cells: dict[int, Any], messages: list[Message], folders: tuple[Path, ...]) -> None:
        slots = _slots(kind, messages)
        if not slots:
            inline = [part for message in messages for part in message["content"] if part["type"] == kind]
            first = next((message for message in messages if message["role"] == "user"), messages[-1])
            first["content"][:0] = [
                {"type": kind, "cell": cell} for cell in self._not_inline(list(cells.values()), inline, folders)
            ]
            return
        numbers = [int(slot["number"]) if slot.get("number") else None for slot in slots]
        if set(numbers) != set(cells):
            cells = dict(enumerate(cells.values(), 1))
        in_turn = iter(range(1, len(slots) + 1))
        wanted = [next(in_turn) if number is None else number for number in numbers]
        if set(wanted) != set(cells):
            markers = " ".join(f"<{kind}{slot.get('number', '')}>" for slot in slots[:8])
            raise RowError(
                f"the prompt has {len(slots)} {kind} marker(s) ({markers}), and the row has {len(cells)} {kind}(s)"
            )
        for slot, number in zip(slots, wanted, strict=True):
            slot["cell"] = cells[number]

    def _not_inline(self, cells: list[Any], inline: list[dict[str, Any]], folders: tuple[Path, ...]) -> list[Any]:
        """A column often repeats what the messages hold: by the same name, or as the bytes of what they name."""
        held = [unwrap(part["cell"])[0] for part in inline]
        stored = [unwrap(cell)[0] for cell in cells]
        if len(held) == len(stored) and all(
            isinstance(a, str) != isinstance(b, str) for a, b in zip(held, stored, strict=True)
        ):
            for part, cell, name in zip(inline, cells, held, strict=True):
                both_there = holds_media(name, folders) and holds_media(cell, folders)
                if both_there and not isinstance(unwrap(cell)[0], Image) and not same_media(name, cell, folders):
                    raise RowError(
                        "a message and a column hold different media. Mark where the column's go, or set "
                        "data.columns.images='' to leave them out."
                    )
                if isinstance(name, str):
                    part["cell"] = cell
            return []
        known = list(map(_identity, held))
        return [cell for cell, bare in zip(cells, stored, strict=True) if _identity(bare) not in known]

    def _reference(self, part: dict[str, Any], folders: tuple[Path, ...]) -> MediaRef:
        cell, beside = unwrap(part["cell"])
        options, unknown = read_options(part["type"], beside | part.get("options", {}))
        if unknown:
            known = ", ".join(sorted(KNOWN_OPTIONS[part["type"]]))
            raise RowError(f"the {part['type']} option {brief(unknown[0])} is unknown. The options are {known}")
        return MediaRef(part["type"], cell, folders, options)

    def _check_for_unused_media(
        self, values: dict[str, Any], used: list[Any], media: list[MediaRef], folders: tuple[Path, ...]
    ) -> None:
        """A column that repeats what is shown is harmless, and so is a name that no file has."""
        if self.config.columns.images is not None:
            return
        for column, cell in values.items():
            if any(cell is other for other in used) or not looks_like_media(cell):
                continue
            items = [item for item in as_list(cell) if holds_media(item, folders)]
            if not media or not all(any(same_media(item, one.cell, folders) for one in media) for item in items):
                name = brief(str(column))
                other = "the column that is meant, to leave it out" if media else "'' to train on the text alone"
                raise RowError(
                    f"the column {name} seems to hold media, which the model would not see. Set "
                    f"data.columns.images={name} (or .videos) to use it, or data.columns.images to {other}."
                )


def _names(values: dict[str, Any]) -> str:
    return brief(str([brief(str(name), 40) for name in values]), 400)


def _identity(cell: Any) -> Any:
    return Path(str(cell).removeprefix("file://")) if isinstance(cell, str | Path) else cell


def _numbered_images(values: dict[str, Any]) -> dict[int, Any]:
    matches = ((_NUMBERED_COLUMN.fullmatch(str(name).strip().lower()), cell) for name, cell in values.items())
    cells = {int(match[1]): cell for match, cell in matches if match and looks_like_media(cell)}
    return dict(sorted(cells.items()))


def _slots(kind: str, messages: list[Message]) -> list[dict[str, Any]]:
    return [
        part for message in messages for part in message["content"] if part["type"] == kind and part["cell"] is None
    ]


def _cut_at_markers(part: dict[str, Any]) -> list[dict[str, Any]]:
    if part["type"] != "text":
        return [part]
    pieces = _MARKER.split(part["text"])
    parts: list[dict[str, Any]] = []
    for start in range(0, len(pieces), 3):
        text, *marker = pieces[start : start + 3]
        if text:
            parts.append({"type": "text", "text": text})
        if marker:
            parts.append({"type": marker[0], "cell": None, "number": marker[1]})
    return parts
