"""A table's rows as problems."""

from dataclasses import replace
from typing import Any

from tapetum.data.cells import find
from tapetum.data.digest import VETTED_ROWS, data_digest
from tapetum.data.prompts import PromptBuilder
from tapetum.data.rows import Row, RowReader
from tapetum.data.tables import open_table
from tapetum.errors import RowError, UserError
from tapetum.types import Problem
from tapetum.utils.log import WarnOnce


class PromptDataset:
    def __init__(self, source: Any, key: str, builder: PromptBuilder) -> None:
        self.key = key
        self.builder = builder
        self.config = builder.config.data
        self.table = open_table(source, key)
        self._warn = WarnOnce()
        self._reader = RowReader(
            self.config, lambda kind, message: self._warn(kind, f"{key}: {message}"), builder.config.environment is None
        )

    def __len__(self) -> int:
        return len(self.table)

    def row(self, index: int) -> Row:
        return self._reader(*self.table.read(index))

    def build(self, index: int) -> Problem | RowError:
        try:
            problem = replace(self.builder(index, self.row(index)), table=self.key)
        except RowError as error:
            return type(error)(f"{self.table.where(index)}: {error}")
        new_tokens = self.builder.config.rollout.max_new_tokens
        if len(problem.prompt) + new_tokens > (context := self.builder.spec.context):
            self._warn(
                "context",
                f"{self.table.where(index)}: {len(problem.prompt)} prompt tokens and rollout.max_new_tokens="
                f"{new_tokens} exceed the model's context of {context}. Lower it, or data.max_prompt_tokens.",
            )
        return problem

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
        for index in range(min(len(self), VETTED_ROWS)):
            try:
                row = self.row(index)
                self.builder.vet(row)
            except RowError as error:
                raise UserError(f"{self.table.where(index)}: {error}") from None
            unseen = {role: name for role, name in unseen.items() if find(row.task.columns, role, self.config) is None}
        for role, name in unseen.items():
            if len(self) <= VETTED_ROWS or name.lower() not in {str(column).lower() for column in row.task.columns}:
                raise UserError(f"data.columns.{role}: no row of {self.key} has a value under {name}")
        return self.digest()

    def digest(self, version: int = 2) -> str:
        return data_digest(self.table, self._reader, version)
