"""A row into chat messages and the media that they show."""

import re
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from PIL.Image import Image

from tapetum.chat.messages import Message, text_part
from tapetum.config.data import DataConfig
from tapetum.data.pages import pages_of
from tapetum.data.question import QuestionTemplate
from tapetum.data.references import KNOWN_OPTIONS, MediaRef, holds_media, read_options, same_media
from tapetum.errors import RowError, UserError, brief
from tapetum.interop.media import as_list, is_clip, is_pdf_cell, is_still, looks_like_media, unwrap
from tapetum.interop.messages import chat_messages
from tapetum.interop.rows import Example, Numbered, Reading, names_for, read_example
from tapetum.types import Task

_IMAGE_COLUMN = re.compile(r"img|(image|img)[ _]?(url|path|file)", re.I)
_MARKER = re.compile(r"<(image|video)[ _]?(\d{0,6})>")
_PHI_MARKER = re.compile(r"<\|(image_\d{1,6})\|>")


@dataclass(frozen=True)
class Row:
    messages: list[Message]  # each content is a list of parts
    media: list[MediaRef]  # in the order of the parts
    task: Task
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # of the chat template
    objects: dict[str, Any] | None = None  # boxes that the text has markers for
    roles: dict[str, list[str]] = field(default_factory=dict)  # the columns that filled each
    rejected: "Row | None" = None  # of a preference pair, whose chosen conversation this is


class RowReader:
    """Where replies are wanted, a row's messages go on to the last that is to be learnt."""

    def __init__(self, config: DataConfig, reading: Reading) -> None:
        self.reading = reading
        self.replies = reading.replies
        self.config = config
        self.template = None if config.template is None else QuestionTemplate(config.template)
        self.in_template = self.template.columns if self.template else set()
        self.root = None if config.media_root is None else Path(config.media_root).expanduser()
        if self.root is not None and not self.root.is_dir():
            raise UserError(f"data.media_root: there is no folder {self.root}")

    def __call__(self, values: dict[str, Any], folder: Path) -> Row:
        try:
            return self._read(values, (folder, Path()) if self.root is None else (self.root, folder))
        except RecursionError:
            raise RowError("it is nested too deeply") from None

    def _read(self, values: dict[str, Any], folders: tuple[Path, ...]) -> Row:
        example = read_example(values, self.config, self.reading, self.in_template)
        if self.template is not None and self.template.stands_alone and example.task.prompt == "":
            example = replace(example, task=replace(example.task, prompt=self.template("", values)))
        elif "prompt" not in example.roles and self.reading.needs_prompt:
            names = ", ".join(names_for("prompt", self.config))
            raise RowError(
                f"no text under {names}; the columns are {_names(values)}. Set data.columns.prompt, or give the whole "
                "question as data.template."
            )
        if example.task.prompt == []:
            raise RowError("the prompt has no message before the assistant's")
        row = self._row(example, folders)
        self._check_for_unused_media(example, row.media, folders)
        return row if example.rejected is None else replace(row, rejected=self._row(example.rejected, folders))

    def _row(self, example: Example, folders: tuple[Path, ...]) -> Row:
        messages = chat_messages(example.turns, self.config.ignore)
        self._rewrite(messages, example)
        if "teacher_images" in example.roles.get("images", ()):  # they also take the place of those in the messages
            for part in (part for message in messages for part in message["content"] if part["type"] == "image"):
                part |= {"cell": None, "options": {}}
        cells = self._media_cells(example, messages)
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
        roles = example.roles | ({"data.template": sorted(self.in_template)} if self.in_template else {})
        return Row(messages, media, example.task, example.tools, example.variables, example.objects, roles)

    def _rewrite(self, messages: list[Message], example: Example) -> None:
        """Apply the template, cut the text at its markers, and add the system message."""
        is_a_hint = "teacher_prompt" in example.roles.get("prompt", ())  # which only `content` would show
        if self.template is not None and not (is_a_hint and self.template.stands_alone):
            asked = [message for message in messages if message["role"] == "user" or not self.replies] or messages
            parts = asked[-1]["content"]
            if not any(part["type"] == "text" for part in parts):
                parts.append({"type": "text", "text": ""})
            last = next(part for part in reversed(parts) if part["type"] == "text")
            last["text"] = self.template(last["text"], example.task.columns)
        for message in messages:
            message["content"] = [piece for part in message["content"] for piece in _cut_at_markers(part)]
        if self.config.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": [text_part(self.config.system_prompt)]})

    def _media_cells(self, example: Example, messages: list[Message]) -> dict[str, dict[int, Any]]:
        """Each kind's cells by their numbers. A file's name can overrule its column."""
        numbered = isinstance(example.images, Numbered)
        if numbered and example.images and example.videos is None:
            return {"image": example.images, "video": {}}
        images = list(example.images.values()) if numbered else as_list(example.images)
        videos = [] if example.videos is example.images else as_list(example.videos)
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
        return {"image": dict(enumerate(images, 1)), "video": dict(enumerate(videos, 1))}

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

    def _check_for_unused_media(self, example: Example, media: list[MediaRef], folders: tuple[Path, ...]) -> None:
        """A column that repeats what is shown is harmless, and so is a name that no file has."""
        if self.config.columns.images is not None or self.reading.teacher:
            return
        used = chain(
            self.config.ignore, ["teacher_images"], names_for("response", self.config), *example.roles.values()
        )
        known = set(map(str.lower, used))
        cells = _unknown(example.task.columns, known)
        is_blind = not media and self.reading.needs_prompt  # so fainter signs count too
        if is_blind:
            cells |= _unknown(_nested_files(cells, folders), known)
        for column, cell in cells.items():
            is_named_so = is_blind and isinstance(cell, str) and cell and _IMAGE_COLUMN.fullmatch(column.strip())
            if not (is_named_so or looks_like_media(cell)):
                continue
            items = [item for item in as_list(cell) if holds_media(item, folders)]
            if all(map(is_pdf_cell, as_list(cell))) and (media or not items):  # it says where the row comes from
                continue
            if not media or not all(any(same_media(item, one.cell, folders) for one in media) for item in items):
                name = brief(str(column))
                other = "the column that is meant, to leave it out" if media else "'' to train on the text alone"
                raise RowError(
                    f"the column {name} seems to hold media, which the model would not see. Set "
                    f"data.columns.images={name} (or .videos) to use it, or data.columns.images to {other}."
                )


def _unknown(cells: dict[str, Any], known: set[str]) -> dict[str, Any]:
    return {str(name): cell for name, cell in cells.items() if str(name).strip().lower() not in known}


def _nested_files(cells: dict[str, Any], folders: tuple[Path, ...]) -> dict[str, Any]:
    objects = {name: cell for name, cell in cells.items() if isinstance(cell, dict)}
    inner = {f"{name}.{key}": one for name, cell in objects.items() for key, one in cell.items()}
    return {name: one for name, one in inner.items() if isinstance(one, str) and holds_media(one, folders)}


def _names(values: dict[str, Any]) -> str:
    return brief(str([brief(str(name), 40) for name in values]), 400)


def _identity(cell: Any) -> Any:
    return Path(str(cell).removeprefix("file://")) if isinstance(cell, str | Path) else cell


def _slots(kind: str, messages: list[Message]) -> list[dict[str, Any]]:
    return [
        part for message in messages for part in message["content"] if part["type"] == kind and part["cell"] is None
    ]


def _cut_at_markers(part: dict[str, Any]) -> list[dict[str, Any]]:
    if part["type"] != "text":
        return [part]
    pieces = _MARKER.split(_PHI_MARKER.sub(r"<\1>", part["text"]))
    parts: list[dict[str, Any]] = []
    for start in range(0, len(pieces), 3):
        text, *marker = pieces[start : start + 3]
        if text:
            parts.append({"type": "text", "text": text})
        if marker:
            parts.append({"type": marker[0], "cell": None, "number": marker[1]})
    return parts
