"""A table's rows as problems."""

import hashlib
from dataclasses import replace
from typing import Any

from tapetum.data.prompts import PromptBuilder
from tapetum.data.rows import Row, RowReader, find
from tapetum.data.tables import open_table
from tapetum.errors import RowError, UserError
from tapetum.types import Problem

VETTED_ROWS = 1000


class PromptDataset:
    def __init__(self, source: Any, key: str, builder: PromptBuilder) -> None:
        self.key = key
        self.builder = builder
        self.config = builder.config.data
        self.table = open_table(source, key)
        self._reader = RowReader(self.config)

    def __len__(self) -> int:
        return len(self.table)

    def row(self, index: int) -> Row:
        return self._reader(*self.table.read(index))

    def build(self, index: int) -> Problem | RowError:
        try:
            return replace(self.builder(index, self.row(index)), table=self.key)
        except RowError as error:
            return type(error)(f"{self.table.where(index)}: {error}")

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
        """Refuse a malformed row among the first ones, without opening media. Gives a fingerprint of the data."""
        unseen = {role: name for role, name in self.config.columns if name}
        digest = hashlib.sha256(self.table.digest() if len(self) > VETTED_ROWS else b"")
        for index in range(min(len(self), VETTED_ROWS)):
            try:
                row = self.row(index)
                self.builder.vet(row)
            except RowError as error:
                raise UserError(f"{self.table.where(index)}: {error}") from None
            unseen = {role: name for role, name in unseen.items() if find(row.task.columns, role, self.config) is None}
            digest.update(_stable([row.messages, row.task.answer, row.media]))
        for role, name in unseen.items():
            if len(self) <= VETTED_ROWS or name.lower() not in {str(column).lower() for column in row.task.columns}:
                raise UserError(f"data.columns.{role}: no row of {self.key} has a value under {name}")
        return f"{len(self)} rows, digest {digest.hexdigest()[:16]}"


def _stable(value: Any) -> bytes:
    """Bytes that are the same in every process, which an image object's `repr` is not."""
    if isinstance(value, list | tuple | dict):
        return b"[%s]" % b",".join(map(_stable, value.items() if isinstance(value, dict) else value))
    if isinstance(value, bytes):
        return b"%d %s" % (len(value), value[-4096:])
    return ascii(value if isinstance(value, str | int | float) else getattr(value, "size", type(value))).encode()
