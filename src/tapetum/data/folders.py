"""Images and PDFs as rows, one for each file."""

import glob
import logging
import os
from pathlib import Path
from typing import Any

from tapetum.data.files import READERS
from tapetum.data.tables import may_hold_rows
from tapetum.errors import UserError, brief
from tapetum.interop.media import is_clip, is_still
from tapetum.utils.files import files_under


def media_files(source: Any, key: str) -> dict[str, Path] | None:
    """By their names, where `source` is such a file, a glob of them or a folder of them. None if it stands for rows."""
    if not isinstance(source, str):
        return None
    path = Path(source).expanduser()
    if os.path.isdir(path):
        named = {file.relative_to(path).as_posix(): file for file in files_under(path)}
    else:
        matches = [str(path)] if os.path.exists(path) else sorted(glob.glob(str(path), recursive=True))
        start = os.path.commonpath([Path(match).parent for match in matches]) if matches else ""
        named = {Path(match).relative_to(start).as_posix(): Path(match) for match in matches}
    named = {name: file for name, file in named.items() if not file.is_dir() and "/." not in f"/{name}"}
    media = {name: file for name, file in named.items() if is_still(file) or is_clip(file) or file.suffix == ".gif"}
    others = [name for name in named if name not in media]
    tables = [name for name in others if _is_table(named[name])]
    if tables and any("/" not in name for name in media):
        raise UserError(
            f"{key}: {source} holds both rows, in {tables[0]}, and images or PDFs. Name the file of rows, or the "
            f"others with a glob such as {path / ('*' + next(iter(media.values())).suffix)}."
        )
    if tables or not media:
        return None
    if left := [name for name in others if named[name].exists() and named[name].stat().st_size]:
        logging.getLogger("tapetum").warning("Not images or PDFs, and left out: %s", brief(", ".join(left), 300))
    return media


def _is_table(file: Path) -> bool:
    """An empty file may be the one that answers are about to be written to."""
    return file.suffix.lower() in READERS and file.exists() and file.stat().st_size > 0 and may_hold_rows(file)
