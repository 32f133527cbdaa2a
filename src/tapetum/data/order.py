"""Which row each draw takes. It is a function of the cursor alone, so a resumed run goes on exactly."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache

import numpy as np

from tapetum.types import Array


@dataclass(frozen=True)
class Cursor:
    """All that a resumed run needs to go on with the same rows."""

    drawn: int = 0
    bad: list[int] = field(default_factory=list)
    overlong: int = 0
    passed_over: list[int] = field(default_factory=list)  # in a weighted mix, each set's rows that could not be used


@lru_cache(64)
def _permutation(rows: int, *seed: int) -> Array:
    return np.random.default_rng(seed).permutation(rows)


class Order:
    """Every row once an epoch. `seed` None keeps the table's order."""

    def __init__(self, rows: int, seed: int | None) -> None:
        self.rows = rows
        self.seed = seed

    def row(self, cursor: Cursor, ahead: int = 0) -> int:
        epoch, place = divmod(cursor.drawn + ahead, self.rows)
        return place if self.seed is None else int(_permutation(self.rows, self.seed, epoch)[place])

    def past_unusable(self, cursor: Cursor) -> Cursor:
        return replace(cursor, drawn=cursor.drawn + 1)

    def candidates(self, cursor: Cursor) -> int:
        """The number of rows that could fill this draw."""
        return self.rows


class WeightedOrder(Order):
    """Sets take turns in proportion to their weights, and each goes through its own epochs.

    A set's next turn is due at (turns taken + 1/2) / weight, which keeps every stretch of draws close to proportion.
    """

    def __init__(self, sizes: list[int], weights: list[float], seed: int | None) -> None:
        super().__init__(sum(sizes), seed)
        self.sizes = sizes
        total = sum(map(Fraction, weights))
        self.shares = [Fraction(weight) / total for weight in weights]

    def _turn(self, draw: int) -> tuple[int, int]:
        """Whose turn it is, and how many that set has had."""
        earlier = max(0, draw - len(self.shares))
        taken = [math.floor(earlier * share + Fraction(1, 2)) for share in self.shares]
        while True:
            due = [(2 * count + 1) / share for count, share in zip(taken, self.shares, strict=True)]
            number = due.index(min(due))
            if sum(taken) == draw:
                return number, taken[number]
            taken[number] += 1

    def row(self, cursor: Cursor, ahead: int = 0) -> int:
        number, taken = self._turn(cursor.drawn + ahead)
        size = self.sizes[number]
        epoch, place = divmod(taken + (cursor.passed_over[number] if cursor.passed_over else 0), size)
        inside = place if self.seed is None else int(_permutation(size, self.seed, epoch, number + 1)[place])
        return sum(self.sizes[:number]) + inside

    def past_unusable(self, cursor: Cursor) -> Cursor:
        """The same set fills the draw, so that rows which cannot be used do not shift the mix."""
        passed_over = list(cursor.passed_over) or [0] * len(self.sizes)
        passed_over[self._turn(cursor.drawn)[0]] += 1
        return replace(cursor, passed_over=passed_over)

    def candidates(self, cursor: Cursor) -> int:
        return self.sizes[self._turn(cursor.drawn)[0]]
