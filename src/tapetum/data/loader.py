"""A dataset's problems in a seeded order, and prepared ahead of need."""

import asyncio
import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from tapetum.data.dataset import PromptDataset
from tapetum.data.order import Cursor, order_of
from tapetum.data.ties import PERIODS
from tapetum.errors import PromptTooLong, RowError, UserError
from tapetum.types import Problem, Segment

log = logging.getLogger("tapetum")


class PromptLoader:
    """Draws a dataset's problems. `seed` None keeps each table's order."""

    def __init__(self, dataset: PromptDataset, seed: int | None, cursor: Cursor) -> None:
        self.dataset = dataset
        self.cursor = cursor
        self._order = order_of(dataset.sizes, [rows.weight for rows in dataset.sets], seed)
        self._ahead: dict[int, asyncio.Future[Problem | RowError]] = {}  # by row

    def take_appended_rows(self, old_sizes: list[int]) -> None:
        if added := len(self.dataset) - sum(old_sizes):
            log.info("%s has %d new rows. They are drawn from the next epoch on.", self.dataset.key, added)
            self.cursor = self._order.after_growth(self.cursor, old_sizes)

    def prefetch(self, count: int) -> None:
        """Starts on the next rows. Without workers, that would only take cores from the model."""
        if self.dataset.preprocess.workers:
            rows = dict.fromkeys(islice(self._coming_rows(), count))
            self._ahead = {row: self._ahead.get(row) or asyncio.ensure_future(self.dataset.build(row)) for row in rows}

    def _coming_rows(self) -> Iterator[int]:
        cursor = self.cursor
        while True:
            row, cursor = self._order.next_row(cursor)
            yield row
            cursor = replace(cursor, drawn=cursor.drawn + 1)

    async def prefetched(self) -> list[Segment]:
        """The prompts of those rows, once they are ready. An error is left for `take` to raise."""
        built = await asyncio.gather(*map(asyncio.shield, self._ahead.values()), return_exceptions=True)
        return [problem.prompt for problem in built if isinstance(problem, Problem)]

    async def take(self, count: int, until: int | None = None) -> list[tuple[int, Problem]]:
        """The next usable problems, each with the number of its draw. Stops short at the draw `until`."""
        taken: list[tuple[int, Problem]] = []
        misses = 0
        while len(taken) < count and self.cursor.drawn != until:
            row, self.cursor = self._order.next_row(self.cursor)
            draw = self.cursor.drawn
            if row not in self._ahead or not taken or misses:
                self.prefetch(min(count - len(taken), count if until is None else until - draw))
            built = await (self._ahead.pop(row, None) or self.dataset.build(row))
            if isinstance(built, Problem):
                self.cursor = replace(self.cursor, drawn=draw + 1)
                taken.append((draw, built))
                misses = 0
                continue
            self.cursor = self._order.passing_over(self.cursor)
            self._skip(row, built)
            misses += 1
            epochs = 1 + (PERIODS[-1] if self.cursor.ties else 1)  # so that every row has had its turn
            if misses >= epochs * self._order.candidates(self.cursor):
                raise UserError(f"{self.dataset.key} has no usable row. {built}")
        return taken

    def _skip(self, row: int, error: RowError) -> None:
        if isinstance(error, PromptTooLong):
            self.cursor = replace(self.cursor, overlong=self.cursor.overlong + 1)
            if self.cursor.overlong <= 3:
                log.warning("Dropped %s", error)
        elif row not in self.cursor.bad:
            self.cursor = replace(self.cursor, bad=[*self.cursor.bad, row])
            if len(self.cursor.bad) > (cap := self.dataset.builder.config.max_bad_rows):
                raise UserError(f"More than data.max_bad_rows={cap} rows cannot be used. The last is {error}")
            log.warning("Skipped %s", error)
