"""Random access to the rows of one file, without holding the file in memory."""

import csv
import io
import json
import os
import pickle
import re
import tempfile
import threading
import weakref
import zlib
from array import array
from bisect import bisect_right
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet

from tapetum.errors import RowError, UserError, brief
from tapetum.interop.cells import parse_list
from tapetum.interop.rows import USUAL_NAMES
from tapetum.types import Label, ListText

MAX_JSON_BYTES = 2**30
_MOST_NOTES = 50  # lines above a CSV file's header
_USUAL = {name for names in USUAL_NAMES.values() for name in names}
_WRAPPERS = ("data", "rows", "records", "items", "examples", "annotations", "questions")


class Shard(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class _Spool:
    """Rows kept in an unnamed temporary file, for formats that can only be read in order."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the spool
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])
        self.lines = array("q")  # where each row starts in its file, if that has lines

    def __len__(self) -> int:
        return len(self._ends) - 1

    def extend(self, rows: Iterable[dict[str, Any]]) -> None:
        for row in rows:
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(row)))
        self._file.flush()

    def __getitem__(self, index: int) -> Any:
        start, end = self._ends[index : index + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))


class JsonLines:
    """Parsed a line at a time: Arrow would force one type on a column, and read an answer of 2024-01-01 as a date."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines = array("q")
        self._starts = array("q")
        self._checksums = array("q")
        with path.open("rb") as file:
            start = 0
            for number, line in enumerate(file, 1):
                if line.removeprefix(BOM_UTF8).strip():
                    self.lines.append(number)
                    self._starts.append(start)
                    self._checksums.append(zlib.crc32(line.rstrip()))
                start += len(line)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> Any:
        with self.path.open("rb") as file:
            file.seek(self._starts[index])
            line = file.readline()
        if zlib.crc32(line.rstrip()) != self._checksums[index]:
            raise _rewritten(self.path)
        try:
            return json.loads(line.decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise RowError(f"not valid JSON in UTF-8: {error}") from None


def _rewritten(path: Path) -> UserError:
    return UserError(f"{path} was rewritten while it was in use. Rows may be appended, but not changed.")


def open_json(path: Path) -> Shard:
    """An array of rows, or a row a line, whichever the suffix says. An object may wrap the array."""
    with path.open("rb") as file:
        start = file.read(4096).removeprefix(BOM_UTF8).lstrip()
    if not re.match(rb"\[\s*[{\]]|\{\s*\n", start) and not (path.suffix.lower() == ".json" and start[:1] == b"["):
        lines = JsonLines(path)
        if len(lines) != 1 or path.suffix.lower() != ".json":
            return lines
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError("a JSON array over 1 GiB would have to fit in memory; save it as JSONL or Parquet")
    text = path.read_text("utf-8-sig")
    values = []
    place = 0
    while start_of_next := re.compile(r"\S").search(text, place):  # as `jq` prints rows, each on several lines
        value, place = json.JSONDecoder().raw_decode(text, start_of_next.start())
        values.append(value)
    spool = _Spool()
    spool.extend(_unwrapped(values[0]) if len(values) == 1 else values)
    return spool


def _unwrapped(value: Any) -> list[Any]:
    if not isinstance(value, dict):
        return value
    wrapped = [value[key] for key in _WRAPPERS if isinstance(value.get(key), list)]
    return wrapped[0] if len(wrapped) == 1 and not _known_columns(value) else [value]


def _known_columns(names: Iterable[str]) -> int:
    return len(_USUAL.intersection(name.strip().lower() for name in names))


def open_csv(path: Path) -> Shard:
    """Every cell is text, so that an answer of 007 or 1.50 stays as written. Spaces around it are dropped."""
    csv.field_size_limit(MAX_JSON_BYTES)
    with path.open(encoding="utf-8-sig", newline="") as file:
        skipped, delimiter = _find_header(list(islice(file, _MOST_NOTES)))
        file.seek(0)
        records = _csv_records(islice(file, skipped, None), delimiter, skipped + 1)
        names = [name.strip() for name in next(records, (0, []))[1]]
        if repeated := {name for name in names if name and names.count(name) > 1}:
            raise ValueError(f"the column {repeated.pop()} appears twice")
        spool = _Spool()
        for line, cells in records:
            spool.extend([_csv_row(names, cells, line)])
            spool.lines.append(line)
    return spool


def _find_header(lines: list[str]) -> tuple[int, str]:
    """How many lines of titles and notes come before it, and its delimiter. Excel's `sep=` line may name that."""
    declared = re.fullmatch(r'"?sep=(.)"?[,;\s]*', lines[0]) if lines else None
    candidates = []
    widest = 0
    for number, line in islice(enumerate(lines), bool(declared), None):
        delimiter = declared[1] if declared else max(",;\t", key=line.count)
        cells = [cell for cell in next(csv.reader([line.strip("\r\n")], delimiter=delimiter), []) if cell.strip()]
        if (known := _known_columns(cells)) > 1:
            return number, delimiter
        if len(cells) > widest or (known and len(cells) == widest == 1):  # a note has fewer cells than the header
            candidates.append((not known, len(cells) < 2, number, delimiter))
            widest = len(cells)
    return min(candidates, default=(0, ","))[-2:]


def _csv_records(lines: Iterable[str], delimiter: str, start: int) -> Iterator[tuple[int, list[str]]]:
    """Those that hold anything, each with the line that it starts on."""
    taken: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    try:
        for cells in csv.reader(noted(), delimiter=delimiter, skipinitialspace=True):
            if len(taken) > 1:  # a quote that is left open swallows the rows after it
                record = re.sub(f'" +(?=[{re.escape(delimiter)}\r\n])', '"', "".join(taken))
                list(
                    csv.reader(io.StringIO(record, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
                )
            if any(cell.strip() for cell in cells):
                yield start, cells
            start += len(taken)
            taken.clear()
    except csv.Error as error:
        raise ValueError(f"a quote opens on line {start} and is not closed at the end of a cell ({error})") from None


def _csv_row(names: list[str], cells: list[str], line: int) -> dict[str, Any]:
    """A spreadsheet may pad a line with empty cells, or leave out those that have no name."""
    if any(names[len(cells) :]) or any(cell.strip() for cell in cells[len(names) :]):
        raise ValueError(f"line {line}: Expected {len(names)} columns, got {len(cells)}. The header has {brief(names)}")
    return {name: _csv_cell(cell.strip()) for name, cell in zip(names, cells, strict=False) if name}


def _csv_cell(text: str) -> str | None:
    items = parse_list(text) if re.match(r"\[\s*['\"]", text) else None
    if items and all(isinstance(item, str) for item in items):
        cell = ListText(text)
        cell.items = items
        return cell
    return text or None


class Parquet:
    """Opening reads the footer alone. A row group is streamed to disk when one of its rows is first wanted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        metadata = pyarrow.parquet.read_metadata(path)
        self._starts = [0, *accumulate(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))]
        self._spool: _Spool | None = None
        self._spooled_at: dict[int, int] = {}
        self._lock = threading.Lock()
        self._metadata = metadata

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        group = bisect_right(self._starts, index) - 1
        with self._lock:
            spool = self._spool = self._spool or _Spool()
            if group not in self._spooled_at:
                first = len(spool)
                with pyarrow.parquet.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file:
                    if not self._still_holds(file.metadata, group):
                        raise _rewritten(self.path)
                    for batch in file.iter_batches(32, [group], use_threads=False):
                        spool.extend(python_rows(batch))
                self._spooled_at[group] = first
        return spool[self._spooled_at[group] + index - self._starts[group]]

    def _still_holds(self, now: Any, group: int) -> bool:
        """By the footer, which has each column's offsets, sizes and extremes."""
        return group < now.num_row_groups and now.row_group(group).equals(self._metadata.row_group(group))


def python_rows(batch: Any) -> list[dict[str, Any]]:
    """`datasets` stores values of mixed type, such as message contents, as Arrow's JSON type."""
    rows = batch.to_pylist()
    kind = pa.struct(batch.schema)
    rows = [_parse_json(row, kind) for row in rows] if "arrow.json" in str(kind) else rows
    for column, labels in _class_labels((batch.schema.metadata or {}).get(b"huggingface", b"{}")).items():
        for row in rows:
            if type(row.get(column)) is int and row[column] in range(len(labels)):
                row[column] = labels[row[column]]
    return rows


@lru_cache(64)
def _class_labels(described: bytes) -> dict[str, list[Label]]:
    found = {}
    for column, feature in (json.loads(described).get("info", {}).get("features") or {}).items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            names = list(map(str, feature["names"]))
            are_words = all(len(name) > 1 and not name[0].isdecimal() for name in names)
            found[column] = list(map(Label, range(len(names))))
            for label, name in zip(found[column], names, strict=True):
                label.name, label.goes_by_number = name, are_words
    return found


def _parse_json(value: Any, kind: Any) -> Any:
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _parse_json(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parse_json(item, kind.value_type) for item in value]
    return value


# In a folder, the first of these kinds that is present counts.
READERS: dict[str, Callable[[Path], Shard]] = {
    ".parquet": Parquet,
    ".jsonl": open_json,
    ".ndjson": open_json,
    ".json": open_json,
    ".csv": open_csv,
    ".tsv": open_csv,
}
