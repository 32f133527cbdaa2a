"""A table's rows as problems: vetted at the start, in a seeded order, and prepared ahead of need."""

import hashlib
import logging
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from tapetum.data.prompts import PromptBuilder
from tapetum.data.rows import Row, RowReader, find
from tapetum.data.tables import open_table
from tapetum.device import same_gpu
from tapetum.errors import PromptTooLong, RowError, UserError
from tapetum.types import Array, Problem

VETTED_ROWS = 1000
log = logging.getLogger("tapetum")


class Problems:
    def __init__(self, source: Any, key: str, builder: PromptBuilder) -> None:
        self.key, self.builder, self.config = key, builder, builder.config.data
        self.table, self._reader = open_table(source, key), RowReader(self.config)

    def __len__(self) -> int:
        return len(self.table)

    def row(self, index: int) -> Row:
        return self._reader(*self.table.read(index))

    def build(self, index: int) -> Problem | RowError:
        try:
            return replace(self.builder(index, self.row(index)), table=self.key)
        except RowError as error:
            return type(error)(f"{self.table.where(index)}: {error}")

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


@dataclass(frozen=True)
class Cursor:
    """All that a resumed run needs to go on with the same rows."""

    drawn: int = 0
    bad: list[int] = field(default_factory=list)
    overlong: int = 0


@lru_cache(2)
def _order(rows: int, seed: int, epoch: int) -> Array:
    return np.random.default_rng([seed, epoch]).permutation(rows)


class Feed:
    """`seed` None keeps the table's order. With `threads`, rows are prepared side by side."""

    def __init__(self, problems: Problems, seed: int | None, threads: int, cursor: Cursor) -> None:
        self.problems, self.seed, self.cursor = problems, seed, cursor
        self._pool = ThreadPoolExecutor(threads, "tapetum-data", same_gpu()) if threads else None
        self._ahead: deque[Future[Problem | RowError]] = deque()
        self._last_take: tuple[int, int | None] = 0, None

    def _row(self, draw: int) -> int:
        epoch, place = divmod(draw, len(self.problems))
        return place if self.seed is None else int(_order(len(self.problems), self.seed, epoch)[place])

    def _submit(self, count: int, until: int | None) -> None:
        count = count if until is None else min(count, until - self.cursor.drawn)
        while self._pool is not None and len(self._ahead) < count:
            self._ahead.append(self._pool.submit(self.problems.build, self._row(self.cursor.drawn + len(self._ahead))))

    def prepare(self) -> None:
        """Start on as many rows as were last taken. Their threads would slow a prefill, so the engine says when."""
        self._submit(*self._last_take)

    def take(self, count: int, until: int | None = None) -> Iterator[tuple[int, Problem]]:
        """The next usable problems, each with the number of its draw. Stops short at the draw `until`."""
        taken, misses, self._last_take = 0, 0, (count, until)
        while taken < count and self.cursor.drawn != until:
            draw = self.cursor.drawn
            self._submit(count - taken, until)
            built = self._ahead.popleft().result() if self._ahead else self.problems.build(self._row(draw))
            self.cursor = replace(self.cursor, drawn=draw + 1)
            if isinstance(built, Problem):
                taken, misses = taken + 1, 0
                yield draw, built
                continue
            self._skip(self._row(draw), built)
            misses += 1
            if misses >= 2 * len(self.problems):  # so a whole epoch lies among them
                raise UserError(f"{self.problems.key} has no usable row. {built}")

    def _skip(self, row: int, error: RowError) -> None:
        if isinstance(error, PromptTooLong):
            self.cursor = replace(self.cursor, overlong=self.cursor.overlong + 1)
            if self.cursor.overlong <= 3:
                log.warning("Dropped %s", error)
        elif row not in self.cursor.bad:
            self.cursor = replace(self.cursor, bad=[*self.cursor.bad, row])
            if len(self.cursor.bad) > (cap := self.problems.config.max_bad_rows):
                raise UserError(f"More than data.max_bad_rows={cap} rows cannot be used. The last is {error}")
            log.warning("Skipped %s", error)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
