"""The rows of one or several sets, as problems."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate

from tapetum.config.data import DataSource
from tapetum.data.cells import find
from tapetum.data.digest import VETTED_ROWS, data_digest, digest_version
from tapetum.data.prompts import PromptBuilder
from tapetum.data.replies import ReplyBuilder
from tapetum.data.rows import Row, RowReader
from tapetum.data.tables import open_table
from tapetum.errors import RowError, UserError
from tapetum.types import Problem
from tapetum.utils.log import WarnOnce

_MOST_OPENED = 16
WITH_REPLIES = "/replies"  # after the key in a problem's `table`


class RowSet:
    """One source's table, and how its rows are read."""

    def __init__(self, source: DataSource, key: str, builder: PromptBuilder, replies: bool) -> None:
        self.name = source.name
        self.weight = source.weight
        self.label = key if source.name is None else f"{key} ({source.name})"
        self.builder = builder
        self.config = builder.config.data.with_values(source.reading)
        self.table = open_table(source.path, key)
        self.warn = partial(self._warn, WarnOnce())
        self.reader = RowReader(self.config, self.warn, replies or builder.config.environment is None, replies)
        self.build = ReplyBuilder(builder) if replies else builder

    def __len__(self) -> int:
        return len(self.table)

    def _warn(self, once: WarnOnce, kind: str, message: str) -> None:
        once(kind, f"{self.label}: {message}")

    def row(self, index: int) -> Row:
        return self.reader(*self.table.read(index))

    def vet(self) -> None:
        unseen = {role: name for role, name in self.config.columns if name}
        if not self.reader.replies:
            unseen.pop("response", None)
        in_doubt = []
        for index in range(min(len(self), VETTED_ROWS)):
            try:
                row = self.row(index)
                self.builder.vet(row)
            except RowError as error:
                raise UserError(f"{self.table.where(index)}: {error}") from None
            if isinstance(self.build, ReplyBuilder) and self.build.may_be_in_doubt(row):
                in_doubt.append(index)
            unseen = {role: name for role, name in unseen.items() if find(row.task.columns, role, self.config) is None}
        for index in in_doubt[:_MOST_OPENED]:
            with suppress(RowError):
                self.build(index, self.row(index))
        for role, name in unseen.items():
            if len(self) <= VETTED_ROWS or name.lower() not in {str(column).lower() for column in row.task.columns}:
                raise UserError(f"data.columns.{role}: no row of {self.label} has a value under {name}")


class PromptDataset:
    """Rows are numbered through all its sets. With `replies`, each problem comes with the reply to train on."""

    def __init__(self, sources: list[DataSource], key: str, builder: PromptBuilder, replies: bool = False) -> None:
        self.key = key
        self._table = key + WITH_REPLIES if replies else key
        self.builder = builder
        self.config = builder.config.data
        self.sets = [RowSet(source, key, builder, replies) for source in sources]
        self.starts = [0, *accumulate(map(len, self.sets))]

    def __len__(self) -> int:
        return self.starts[-1]

    def _find(self, index: int) -> tuple[RowSet, int]:
        number = bisect_right(self.starts, index) - 1
        return self.sets[number], index - self.starts[number]

    def where(self, index: int) -> str:
        rows, inside = self._find(index)
        return rows.table.where(inside)

    def row(self, index: int) -> Row:
        rows, inside = self._find(index)
        row = rows.row(inside)
        return replace(row, task=replace(row.task, key=self.key, set_name=rows.name, set_row=inside))

    def build(self, index: int) -> Problem | RowError:
        rows, _ = self._find(index)
        try:
            problem = replace(rows.build(index, self.row(index)), table=self._table)
        except RowError as error:
            return type(error)(f"{self.where(index)}: {error}")
        return problem

    def first_rows(self) -> Iterator[Row]:
        """Each set's first that has media, or else its first."""
        for start, rows in zip(self.starts, self.sets, strict=False):
            first = (self.row(start + index) for index in range(min(len(rows), VETTED_ROWS)))
            yield next((row for row in first if row.media), self.row(start))

    def example(self) -> Problem:
        """The first usable row that has media, or else the first usable one."""

        def has_media(index: int) -> bool:
            try:
                return bool(self.row(index).media)
            except RowError:
                return False

        first = sorted(range(min(len(self), VETTED_ROWS)), key=has_media, reverse=True)
        for index in [*first, *range(VETTED_ROWS, len(self))]:
            if isinstance(built := self.build(index), Problem):
                return built
        raise UserError(f"{self.key} has no usable row. {built}")

    def vet(self) -> str:
        """Refuse a malformed row among each set's first, without opening media. Gives a fingerprint of the data."""
        for rows in self.sets:
            rows.vet()
        return self.digest()

    @property
    def sizes(self) -> list[int]:
        return list(map(len, self.sets))

    def digest(self, version: int = 2, sizes: list[int] | None = None) -> str:
        """With `sizes`, the fingerprint of each set's first that many rows."""
        sizes = sizes or self.sizes
        digests = [
            data_digest(rows.table, rows.reader, size, version) for rows, size in zip(self.sets, sizes, strict=True)
        ]
        if len(digests) == 1:
            return digests[0]
        weights = [rows.weight for rows in self.sets]
        combined = hashlib.sha256(repr((digests, weights)).encode()).hexdigest()[:16]
        weighted = f" with the weights {[weight or 1.0 for weight in weights]}" if any(weights) else ""
        return f"{sum(sizes)} rows in {len(digests)} sets{weighted}, digest 2:{combined}"

    def sizes_at(self, digest: str, recorded: list[int] | None) -> list[int] | None:
        """The sets' sizes when they had that fingerprint. None if they have changed other than by appended rows.

        Where a checkpoint has not `recorded` them, one set is taken to have grown.
        """
        added = len(self) - int(digest.partition(" ")[0])
        numbers = range(len(self.sets) if added else 1)
        guesses = [[size - added * (own == grown) for own, size in enumerate(self.sizes)] for grown in numbers]
        for sizes in [recorded] if recorded else guesses:
            fits = len(sizes) == len(self.sets) and all(0 < a <= b for a, b in zip(sizes, self.sizes, strict=True))
            if fits and self.digest(digest_version(digest), sizes) == digest:
                return sizes
        return None
