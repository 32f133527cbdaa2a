"""Random access to the rows of one file, without holding the file in memory."""

import json
import os
import pickle
import tempfile
import threading
import weakref
from array import array
from bisect import bisect_right
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from tapetum.errors import RowError

MAX_JSON_BYTES = 2**30


class Shard(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class _Spool:
    """Rows kept in an unnamed temporary file, for formats that can only be read in order."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the spool
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])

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
        with path.open("rb") as file:
            start = 0
            for number, line in enumerate(file, 1):
                if line.removeprefix(BOM_UTF8).strip():
                    self.lines.append(number)
                    self._starts.append(start)
                start += len(line)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> Any:
        with self.path.open("rb") as file:
            file.seek(self._starts[index])
            try:
                return json.loads(file.readline().decode("utf-8-sig"))
            except (ValueError, RecursionError) as error:
                raise RowError(f"not valid JSON in UTF-8: {error}") from None


def open_json(path: Path) -> Shard:
    """An array of rows. `Dataset.to_json` writes lines under this suffix, so those are taken too."""
    with path.open("rb") as file:
        if not file.read(4096).removeprefix(BOM_UTF8).lstrip().startswith(b"["):
            return JsonLines(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError("a JSON array over 1 GiB would have to fit in memory; save it as JSONL or Parquet")
    spool = _Spool()
    spool.extend(json.loads(path.read_text("utf-8-sig")))
    return spool


def open_csv(path: Path) -> Shard:
    """Every cell is text, so that an answer of 007 or 1.50 stays as written. Spaces around it are dropped."""
    with path.open(encoding="utf-8-sig") as file:
        header = next((line for line in file if line.strip()), "")
    parsing = pyarrow.csv.ParseOptions(
        delimiter=max(",;\t", key=header.count),
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
    )
    reading = pyarrow.csv.ReadOptions(block_size=2**24)
    names = pyarrow.csv.open_csv(path, reading, parsing).schema.names
    if repeated := {name for name in names if name and names.count(name) > 1}:
        raise ValueError(f"the column {repeated.pop()} appears twice")
    types = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    spool = _Spool()
    for batch in pyarrow.csv.open_csv(path, reading, parsing, types):
        rows = (row for row in batch.to_pylist() if any(cell.strip() for cell in row.values()))
        spool.extend({name: cell.strip() or None for name, cell in row.items() if name} for row in rows)
    return spool


class Parquet:
    """Opening reads the footer alone. A row group is streamed to disk when one of its rows is first wanted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        metadata = pyarrow.parquet.read_metadata(path)
        self._starts = [0, *accumulate(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))]
        self._spool: _Spool | None = None
        self._spooled_at: dict[int, int] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        group = bisect_right(self._starts, index) - 1
        with self._lock:
            spool = self._spool = self._spool or _Spool()
            if group not in self._spooled_at:
                first = len(spool)
                with pyarrow.parquet.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file:
                    for batch in file.iter_batches(32, [group], use_threads=False):
                        spool.extend(python_rows(batch))
                self._spooled_at[group] = first
        return spool[self._spooled_at[group] + index - self._starts[group]]


def python_rows(batch: Any) -> list[dict[str, Any]]:
    """`datasets` stores values of mixed type, such as message contents, as Arrow's JSON type."""
    rows = batch.to_pylist()
    kind = pa.struct(batch.schema)
    return [_parse_json(row, kind) for row in rows] if "arrow.json" in str(kind) else rows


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
    ".jsonl": JsonLines,
    ".ndjson": JsonLines,
    ".json": open_json,
    ".csv": open_csv,
    ".tsv": open_csv,
}
