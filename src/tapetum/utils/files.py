"""Listing files, and reading small ones that may be damaged."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

from tapetum.errors import UserError


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f"cannot read {path}: it holds no JSON object")
    return value


def checksum(path: Path) -> str:
    """CRC-32, which finds damage at the speed of a disk."""
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            value = zlib.crc32(chunk, value)
    return f"{value:08x}"


def files_under(folder: Path, follow_links: bool = True) -> list[Path]:
    """In order, but for hidden ones. A link to a folder that is listed anyway, or lies above, is passed over."""
    files: list[Path] = []
    listed = {folder.resolve()}
    for root, folders, names in os.walk(folder, followlinks=follow_links):
        here = Path(root)
        files += (here / name for name in names if not name.startswith("."))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for link in [here / name for name in folders if (here / name).is_symlink()]:
            target = link.resolve()
            if listed.intersection([target, *target.parents]) or here.resolve().is_relative_to(target):
                folders.remove(link.name)
            else:
                listed.add(target)
    return sorted(files)
