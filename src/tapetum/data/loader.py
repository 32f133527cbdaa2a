"""A dataset's problems in a seeded order, and prepared ahead of need."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from tapetum.data.dataset import PromptDataset
from tapetum.data.order import Cursor, order_of
from tapetum.errors import PromptTooLong, RowError, UserError
from tapetum.types import Problem, Segment
from tapetum.utils.device import beside_gpu

log = logging.getLogger("tapetum")


class PromptLoader:
    """`seed` None keeps each table's order. With `threads`, rows are prepared side by side."""

    def __init__(self, dataset: PromptDataset, seed: int | None, threads: int, cursor: Cursor) -> None:
        self.dataset = dataset
        self.cursor = cursor
        self._order = order_of(dataset.sizes, [rows.weight for rows in dataset.sets], seed)
        self._pool = ThreadPoolExecutor(threads, "tapetum-data", beside_gpu()) if threads else None
        self._ahead: dict[int, Future[Problem | RowError]] = {}  # by row
        self._last_take: tuple[int, int | None] = 0, None

    def take_appended_rows(self, old_sizes: list[int]) -> None:
        if added := len(self.dataset) - sum(old_sizes):
            log.info("%s has %d new rows. They are drawn from the next epoch on.", self.dataset.key, added)
            self.cursor = self._order.after_growth(self.cursor, old_sizes)

    def _submit(self, count: int, until: int | None) -> None:
        if self._pool is not None:
            count = count if until is None else min(count, until - self.cursor.drawn)
            rows = dict.fromkeys(self._order.row(self.cursor, ahead) for ahead in range(count))
            self._ahead = {row: self._ahead.get(row) or self._pool.submit(self.dataset.build, row) for row in rows}

    def prepare(self) -> None:
        """Start on as many rows as were last taken. Their threads slow kernel launches, so callers say when."""
        if not self._ahead:
            self._submit(*self._last_take)

    def prepared(self) -> list[Segment]:
        """The prompts that are ready to be taken."""
        built = [future.result() for future in self._ahead.values() if future.done() and not future.exception()]
        return [problem.prompt for problem in built if isinstance(problem, Problem)]

    def take(self, count: int, until: int | None = None) -> Iterator[tuple[int, Problem]]:
        """The next usable problems, each with the number of its draw. Stops short at the draw `until`."""
        taken = 0
        misses = 0
        self._last_take = (count, until)
        while taken < count and self.cursor.drawn != until:
            draw = self.cursor.drawn
            row = self._order.row(self.cursor)
            if row not in self._ahead or not taken or misses:
                self._submit(count - taken, until)
            built = self._ahead.pop(row).result() if self._ahead else self.dataset.build(row)
            if isinstance(built, Problem):
                self.cursor = replace(self.cursor, drawn=draw + 1)
                taken += 1
                misses = 0
                yield draw, built
                continue
            self.cursor = self._order.past_unusable(self.cursor)
            self._skip(row, built)
            misses += 1
            if misses >= 2 * self._order.candidates(self.cursor):  # so a whole epoch lies among them
                raise UserError(f"{self.dataset.key} has no usable row. {built}")

    def _skip(self, row: int, error: RowError) -> None:
        if isinstance(error, PromptTooLong):
            self.cursor = replace(self.cursor, overlong=self.cursor.overlong + 1)
            if self.cursor.overlong <= 3:
                log.warning("Dropped %s", error)
        elif row not in self.cursor.bad:
            self.cursor = replace(self.cursor, bad=[*self.cursor.bad, row])
            if len(self.cursor.bad) > (cap := self.dataset.config.max_bad_rows):
                raise UserError(f"More than data.max_bad_rows={cap} rows cannot be used. The last is {error}")
            log.warning("Skipped %s", error)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
