"""A fingerprint of the training data, by which a run refuses to resume on other rows.

Version 2 hashes rows as they are stored, so that it outlives changes to the row reader. Version 1 hashed them as the
first release parsed them, which `_parsed_as_in_version_1` repeats for the runs that it wrote.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from tapetum.config.data import DataConfig
from tapetum.config.syntax import load_yaml
from tapetum.data.rows import RowReader
from tapetum.data.tables import VETTED_ROWS, Table
from tapetum.errors import RowError
from tapetum.interop.cells import cell_named


def data_digest(table: Table, reader: RowReader, rows: int, version: int = 2) -> str:
    """The fingerprint of the table's first `rows` rows."""
    digest = hashlib.sha256(table.digest(rows) if rows > VETTED_ROWS else b"")
    config, template = reader.config, reader.template
    if version == 2:
        text = template and template.text
        digest.update(_stable([config.columns.model_dump(exclude_none=True), config.system_prompt, text]))
    for index in range(min(rows, VETTED_ROWS)):
        values, _ = table.read(index)
        if version == 2:
            digest.update(_stable(_sorted_without_nulls(values)))
            continue
        try:
            digest.update(_stable(_parsed_as_in_version_1(values, config, template and template.jinja)))
        except (RowError, TypeError, AttributeError, LookupError, ValueError):
            return f"{rows} rows, which the release that started this run could not read"
    return f"{rows} rows, digest {'2:' if version == 2 else ''}{digest.hexdigest()[:16]}"


def digest_version(digest: str) -> int:
    return 2 if " digest 2:" in digest else 1


def _sorted_without_nulls(value: Any, depth: int = 0) -> Any:
    if depth > 20:
        return None
    if isinstance(value, dict):
        kept = sorted((item for item in value.items() if item[1] is not None), key=lambda item: str(item[0]))
        return {key: _sorted_without_nulls(item, depth + 1) for key, item in kept}
    if isinstance(value, list | tuple):
        return [_sorted_without_nulls(item, depth + 1) for item in value]
    return value


def _stable(value: Any) -> bytes:
    """Bytes that are the same in every process, which an image object's `repr` is not."""
    if isinstance(value, list | tuple | dict):
        return b"[%s]" % b",".join(map(_stable, value.items() if isinstance(value, dict) else value))
    if isinstance(value, bytes):
        return b"%d %s" % (len(value), value[-4096:])
    return ascii(value if isinstance(value, str | int | float) else getattr(value, "size", type(value))).encode()


_VERSION_1_NAMES = {
    "prompt": ["prompt", "problem", "question"],
    "images": ["images", "image"],
    "videos": ["videos", "video"],
    "answer": ["answer", "reward_model.ground_truth", "solution", "ground_truth"],
}


def _parsed_as_in_version_1(values: dict[str, Any], config: DataConfig, template: Any) -> list[Any]:
    """Messages, answer and media. It must never change."""

    def find(role: str) -> Any:
        chosen = getattr(config.columns, role)
        cells = (cell_named(values, name) for name in (_VERSION_1_NAMES[role] if chosen is None else [chosen]))
        return next((cell for cell in cells if cell is not None and not (isinstance(cell, list) and not cell)), None)

    prompt = find("prompt")
    turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    roles = [turn["role"] for turn in turns]
    contents = [list(_version_1_parts(turn.get("content"))) for turn in turns]
    if template is not None:
        if not any("text" in part for part in contents[-1]):
            contents[-1].append({"type": "text", "text": ""})
        last = next(part for part in reversed(contents[-1]) if "text" in part)
        last["text"] = template.render({**values, "content": last["text"]})
    contents = [[piece for part in parts for piece in _version_1_pieces(part)] for parts in contents]
    if config.system_prompt is not None and roles[0] != "system":
        roles.insert(0, "system")
        contents.insert(0, [{"type": "text", "text": config.system_prompt}])
    for kind in ("video", "image"):
        cells = find(f"{kind}s")
        if isinstance(cells, str) and cells.startswith("[") and cells.endswith("]"):
            cells = load_yaml(str(cells))
        cells = [
            cell for cell in (cells if isinstance(cells, list | tuple) else [cells]) if cell is not None and cell != ""
        ]
        slots = [part for parts in contents for part in parts if part["type"] == kind and part["cell"] is None]
        in_turn = iter(range(len(slots)))
        for slot in slots:
            slot["cell"] = cells[int(slot["number"]) - 1 if slot.get("number") else next(in_turn)]
        if not slots:
            contents[roles.index("user") if "user" in roles else -1][:0] = [
                {"type": kind, "cell": cell} for cell in cells
            ]
    media = [(part["type"], part["cell"]) for parts in contents for part in parts if "cell" in part]
    messages = [
        {"role": role, "content": [{"type": part["type"]} if "cell" in part else part for part in parts]}
        for role, parts in zip(roles, contents, strict=True)
    ]
    return [messages, find("answer"), media]


def _version_1_parts(content: Any) -> Iterator[dict[str, Any]]:
    for part in content if isinstance(content, list) else [content]:
        part = {"text": part} if isinstance(part, str) else {k: v for k, v in part.items() if v is not None}
        kind = str(part.get("type") or next((k for k in ("image", "video") if k in part), "text")).removesuffix("_url")
        if kind == "text":
            yield {"type": "text", "text": part["text"]}
        else:
            yield {
                "type": kind,
                "cell": next((part[k] for k in (kind, f"{kind}_url", "url", "path") if k in part), None),
            }


def _version_1_pieces(part: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "cell" in part:
        yield part
        return
    pieces = re.split(r"<(image|video)[ _]?(\d{0,6})>", part["text"])
    for start in range(0, len(pieces), 3):
        if pieces[start]:
            yield {"type": "text", "text": pieces[start]}
        if start + 1 < len(pieces):
            yield {"type": pieces[start + 1], "cell": None, "number": pieces[start + 2]}
