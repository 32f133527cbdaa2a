"""A file, a folder of shards, a hub name or a Python object, as one table of rows."""

import glob
import hashlib
import json
import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from tapetum.config.data import is_list_of_paths
from tapetum.data.class_folders import labelled_images
from tapetum.data.files import READERS, JsonLines, Parquet, Shard, python_rows
from tapetum.data.splits import SPLIT_NAMES, choose_split
from tapetum.errors import RowError, UserError, brief
from tapetum.interop.media import is_still
from tapetum.utils.files import files_under

VETTED_ROWS = 1000
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


class Part(NamedTuple):
    name: str
    folder: Path  # media paths are relative to it
    rows: Shard
    file: Path | None = None


class Table:
    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self._starts = [0, *accumulate(len(part.rows) for part in parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def _find(self, index: int) -> tuple[Part, int]:
        number = bisect_right(self._starts, index) - 1
        return self.parts[number], index - self._starts[number]

    def read(self, index: int) -> tuple[dict[str, Any], Path]:
        part, inside = self._find(index)
        try:
            row = part.rows[inside]
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"cannot read {part.name}: {error}") from error
        if not isinstance(row, Mapping):
            raise RowError(f"a row must map column names to values, and this is {type(row).__name__}")
        return dict(row), part.folder

    def head(self) -> Iterator[dict[str, Any]]:
        """Those of the vetted rows that can be read."""
        for index in range(min(len(self), VETTED_ROWS)):
            with suppress(RowError):
                yield self.read(index)[0]

    def digest(self, rows: int) -> bytes:
        """A digest of the files as they were with that many rows, if rows or files have only been appended since.

        Parquet's footer stands for the rest, since it holds every column's sizes and extremes.
        """
        digests = []
        for part, start in zip(self.parts, self._starts, strict=False):
            if part.file is None or (start >= rows and len(self) > rows):
                continue
            digest = hashlib.sha256()
            with part.file.open("rb") as file:
                file.seek(max(0, part.file.stat().st_size - 2**20) if isinstance(part.rows, Parquet) else 0)
                lines = getattr(part.rows, "lines", ())
                for line in islice(file, lines[rows - start] - 1 if rows - start < len(lines) else None):
                    digest.update(line)
            digests.append(digest.digest())
        return b"".join(digests)

    def where(self, index: int) -> str:
        part, inside = self._find(index)
        line = f" (line {part.rows.lines[inside]})" if isinstance(part.rows, JsonLines) else ""
        return f"{part.name}, row {inside}{line}"


class _Undecoded:
    """A `datasets.Dataset` with its media as stored, so that they are vetted before they are decoded."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset.with_format("arrow")

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return python_rows(self.dataset[index])[0]


def open_table(source: Any, key: str) -> Table:
    if isinstance(source, str):
        parts = _open_named(source, key)
    elif is_list_of_paths(source):
        parts = [part for name in source for part in _open_named(name, key)]
    else:
        parts = [_wrap(source, key, key)]
    if not len(table := Table(parts)):
        raise UserError(f"{key}: {source if isinstance(source, str) else 'the dataset'} has no rows")
    return table


def _wrap(rows: Any, name: str, key: str, split: str = "") -> Part:
    if isinstance(rows, Mapping) and type(rows).__name__ == "DatasetDict":
        rows = rows[choose_split(list(rows), split, name, key)]
    if hasattr(rows, "with_format") and hasattr(rows, "__len__"):
        return Part(name, Path.cwd(), rows if rows.format["type"] == "custom" else _Undecoded(rows))
    if not isinstance(rows, Sequence):
        raise UserError(f"{key} must be a path, a hub name, a Dataset or a list of rows, not {type(rows).__name__}")
    return Part(name, Path.cwd(), rows)


def _open_named(source: str, key: str) -> list[Part]:
    name, _, split = (source, "", "") if os.path.exists(source) or "@" not in source else source.rpartition("@")
    path = Path(name).expanduser()
    if not os.path.exists(path) and (matches := sorted(glob.glob(str(path), recursive=True))):
        return [part for match in matches for part in _open_named(f"{match}@{split}" if split else match, key)]
    if path.is_file():
        if split:
            raise UserError(f"{key}: {name} is a single file, so it has no split {split}")
        return [_open_file(path, key)]
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        from datasets import load_from_disk

        return [_wrap(load_from_disk(name), name, key, split)]
    if path.is_dir():
        found = files_under(path, follow_links=False)  # a link beside rows leads to their media, or to other sets
        has_rows = any(file.suffix.lower() in READERS for file in found)
        if not has_rows and (images := list(filter(is_still, files_under(path)))):
            folder, rows = labelled_images(path, images, split, key)
            return [Part(str(folder), folder, rows)]
        return [_open_file(file, key) for file in _shards(path, found, split, key)]
    if path.suffix.lower() in READERS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(:[\w. -]+)?", name):
        raise UserError(f"{key}: there is no file or folder {brief(name, 300)}")
    from datasets import load_dataset

    try:
        return [_wrap(load_dataset(*name.split(":"), split=split or None), name, key)]
    except UserError:
        raise
    except Exception as error:  # `datasets` passes on its HTTP library's errors
        if "Config name is missing" in str(error):
            raise UserError(f"{key}: choose a subset with {name}:SUBSET. {brief(str(error), 600)}") from error
        raise UserError(f"{key}: {name} is not a file or folder, and the hub did not give it: {error}") from error


def _shards(folder: Path, found: list[Path], split: str, key: str) -> list[Path]:
    """Files named after different splits are never mixed."""
    files = next((same for suffix in READERS if (same := [p for p in found if p.suffix.lower() == suffix])), None)
    if files is None:
        raise UserError(f"{key}: {folder} holds no file of the kinds {', '.join(READERS)}")
    by_split: dict[str, list[Path]] = {}
    for file in files:
        words = re.split(r"[\W_]+", str(file.relative_to(folder)).lower())
        for name in {split.lower(), *SPLIT_NAMES}.intersection(words) - {""}:
            by_split.setdefault(name, []).append(file)
    chosen = files
    only_training_rows = key == "data.eval" and list(by_split) == ["train"]
    if split or only_training_rows or (by_split and list(by_split.values()) != [files]):
        chosen = by_split[choose_split(sorted(by_split), split.lower(), str(folder), key)]
    accounted = {*chosen, *(file for name, own in by_split.items() for file in own)}
    stems = {file.with_suffix("") for file in accounted}  # the same rows are often saved in two formats
    others = [p for p in found if p.suffix.lower() in READERS and p.with_suffix("") not in stems]
    passed_over = [p for p in others if p.name not in _METADATA and may_hold_rows(p)]
    if passed_over:
        names = brief(", ".join(str(file.relative_to(folder)) for file in passed_over), 300)
        raise UserError(
            f"{key}: {len(passed_over)} file(s) in {folder} would not be read: {names}. Name the files that are "
            f"meant, in a list or as a glob such as {folder / ('*' + chosen[0].suffix)}."
        )
    return chosen


def may_hold_rows(path: Path) -> bool:
    """A JSON file that is one object, such as a map of labels, has none."""
    with suppress(ValueError):
        return not (
            path.suffix == ".json" and path.stat().st_size < 2**24 and isinstance(json.loads(path.read_bytes()), dict)
        )
    return True


def _open_file(path: Path, key: str) -> Part:
    if path.suffix.lower() not in READERS:
        raise UserError(f"{key}: {path} is none of the kinds {', '.join(READERS)}")
    try:
        return Part(str(path), path.parent, READERS[path.suffix.lower()](path), path)
    except (OSError, ValueError, RecursionError, pa.ArrowException) as error:
        raise UserError(f"{key}: cannot read {path}: {error}") from error
