"""A dataset's problems in a seeded order, and prepared ahead of need."""

import logging
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from tapetum.data.dataset import PromptDataset
from tapetum.errors import PromptTooLong, RowError, UserError
from tapetum.types import Array, Problem
from tapetum.utils.device import same_gpu

log = logging.getLogger("tapetum")


@dataclass(frozen=True)
class Cursor:
    """All that a resumed run needs to go on with the same rows."""

    drawn: int = 0
    bad: list[int] = field(default_factory=list)
    overlong: int = 0


@lru_cache(2)
def _order(rows: int, seed: int, epoch: int) -> Array:
    return np.random.default_rng([seed, epoch]).permutation(rows)


class PromptLoader:
    """`seed` None keeps the table's order. With `threads`, rows are prepared side by side."""

    def __init__(self, dataset: PromptDataset, seed: int | None, threads: int, cursor: Cursor) -> None:
        self.dataset = dataset
        self.seed = seed
        self.cursor = cursor
        self._pool = ThreadPoolExecutor(threads, "tapetum-data", same_gpu()) if threads else None
        self._ahead: deque[Future[Problem | RowError]] = deque()
        self._last_take: tuple[int, int | None] = 0, None

    def _row(self, draw: int) -> int:
        epoch, place = divmod(draw, len(self.dataset))
        return place if self.seed is None else int(_order(len(self.dataset), self.seed, epoch)[place])

    def _submit(self, count: int, until: int | None) -> None:
        count = count if until is None else min(count, until - self.cursor.drawn)
        while self._pool is not None and len(self._ahead) < count:
            self._ahead.append(self._pool.submit(self.dataset.build, self._row(self.cursor.drawn + len(self._ahead))))

    def prepare(self) -> None:
        """Start on as many rows as were last taken. Their threads would slow a prefill, so the engine says when."""
        self._submit(*self._last_take)

    def take(self, count: int, until: int | None = None) -> Iterator[tuple[int, Problem]]:
        """The next usable problems, each with the number of its draw. Stops short at the draw `until`."""
        taken = 0
        misses = 0
        self._last_take = (count, until)
        while taken < count and self.cursor.drawn != until:
            draw = self.cursor.drawn
            self._submit(count - taken, until)
            built = self._ahead.popleft().result() if self._ahead else self.dataset.build(self._row(draw))
            self.cursor = replace(self.cursor, drawn=draw + 1)
            if isinstance(built, Problem):
                taken = taken + 1
                misses = 0
                yield draw, built
                continue
            self._skip(self._row(draw), built)
            misses += 1
            if misses >= 2 * len(self.dataset):  # so a whole epoch lies among them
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
