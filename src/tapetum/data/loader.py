"""A dataset's problems in a seeded order, and prepared ahead of need."""

import asyncio
import logging
from dataclasses import replace

from tapetum.data.dataset import PromptDataset
from tapetum.data.order import Cursor, order_of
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
            rows = dict.fromkeys(self._order.row(self.cursor, ahead) for ahead in range(count))
            self._ahead = {row: self._ahead.get(row) or asyncio.ensure_future(self.dataset.build(row)) for row in rows}

    def prefetched(self) -> list[Segment]:
        """The prompts of those rows, as far as they are ready. An error is left for `take` to raise."""
        ended = [row for row in self._ahead.values() if row.done() and not row.cancelled()]
        built = [row.exception() or row.result() for row in ended]
        return [problem.prompt for problem in built if isinstance(problem, Problem)]

    async def take(self, count: int, until: int | None = None) -> list[tuple[int, Problem]]:
        """The next usable problems, each with the number of its draw. Stops short at the draw `until`."""
        taken: list[tuple[int, Problem]] = []
        misses = 0
        while len(taken) < count and (draw := self.cursor.drawn) != until:
            row = self._order.row(self.cursor)
            if row not in self._ahead or not taken or misses:
                self.prefetch(min(count - len(taken), count if until is None else until - draw))
            built = await (self._ahead.pop(row, None) or self.dataset.build(row))
            if isinstance(built, Problem):
                self.cursor = replace(self.cursor, drawn=draw + 1)
                taken.append((draw, built))
                misses = 0
                continue
            self.cursor = self._order.past_unusable(self.cursor)
            self._skip(row, built)
            misses += 1
            if misses >= 2 * self._order.candidates(self.cursor):  # so a whole epoch lies among them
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
