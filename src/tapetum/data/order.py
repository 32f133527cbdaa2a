"""Which row each draw takes. It is a function of the cursor alone, so a resumed run goes on exactly."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate

import numpy as np

from tapetum.types import Array

Growth = tuple[int, list[int]]  # a number of whole epochs, and the sets' sizes up to their end


@dataclass(frozen=True)
class Cursor:
    """All that a resumed run needs to go on with the same rows."""

    drawn: int = 0
    bad: list[int] = field(default_factory=list)
    overlong: int = 0
    passed_over: list[int] = field(default_factory=list)  # in a weighted mix, each set's rows that could not be used
    # Rows that were appended join at the start of an epoch. A weighted mix has a list for each set.
    earlier: list[list[Growth]] = field(default_factory=list)


@lru_cache(64)
def _permutation(rows: int, *seed: int) -> Array:
    return np.random.default_rng(seed).permutation(rows)


def _place(draw: int, earlier: list[Growth], sizes: list[int]) -> tuple[int, int, list[int]]:
    """The epoch that a draw falls in, its place there, and the sets' sizes in that epoch."""
    epoch = 0
    for until, old_sizes in earlier:
        if draw < (draws := (until - epoch) * sum(old_sizes)):
            sizes = old_sizes
            break
        draw -= draws
        epoch = until
    return epoch + draw // sum(sizes), draw % sum(sizes), sizes


def _with_growth(earlier: list[Growth], drawn: int, old_sizes: list[int]) -> list[Growth]:
    epoch, place, _ = _place(drawn, earlier, old_sizes)
    return [*earlier, (epoch + bool(place), old_sizes)]


def _set_of(row: int, sizes: list[int]) -> tuple[int, int]:
    """A row's set, and its number within that."""
    number = bisect_right(list(accumulate(sizes)), row)
    return number, row - sum(sizes[:number])


class Order:
    """Draws every row once an epoch. `seed` None keeps the table's order."""

    def __init__(self, sizes: list[int], seed: int | None) -> None:
        self.sizes = sizes
        self.seed = seed

    def row(self, cursor: Cursor, ahead: int = 0) -> int:
        epoch, place, sizes = _place(cursor.drawn + ahead, cursor.earlier[0] if cursor.earlier else [], self.sizes)
        row = place if self.seed is None else int(_permutation(sum(sizes), self.seed, epoch)[place])
        return self._renumbered(row, sizes)

    def _renumbered(self, row: int, old_sizes: list[int]) -> int:
        number, inside = _set_of(row, old_sizes)
        return sum(self.sizes[:number]) + inside

    def after_growth(self, cursor: Cursor, old_sizes: list[int]) -> Cursor:
        """The cursor for sets that rows have been appended to. The epoch under way ends without the new rows."""
        bad = [self._renumbered(row, old_sizes) for row in cursor.bad]
        return replace(cursor, bad=bad, earlier=self._earlier(cursor, old_sizes))

    def _earlier(self, cursor: Cursor, old_sizes: list[int]) -> list[list[Growth]]:
        return [_with_growth(cursor.earlier[0] if cursor.earlier else [], cursor.drawn, old_sizes)]

    def past_unusable(self, cursor: Cursor) -> Cursor:
        return replace(cursor, drawn=cursor.drawn + 1)

    def candidates(self, cursor: Cursor) -> int:
        """The number of rows that could fill this draw."""
        return sum(self.sizes)


class WeightedOrder(Order):
    """Sets take turns in proportion to their weights, and each goes through its own epochs.

    A set's next turn is due at (turns taken + 1/2) / weight, which keeps every stretch of draws close to proportion.
    """

    def __init__(self, sizes: list[int], weights: list[float], seed: int | None) -> None:
        super().__init__(sizes, seed)
        total = sum(map(Fraction, weights))
        self.shares = [Fraction(weight) / total for weight in weights]

    def _turn(self, draw: int) -> tuple[int, list[int]]:
        """Whose turn it is, and how many each set has had."""
        earlier = max(0, draw - len(self.shares))
        taken = [math.floor(earlier * share + Fraction(1, 2)) for share in self.shares]
        while True:
            due = [(2 * count + 1) / share for count, share in zip(taken, self.shares, strict=True)]
            number = due.index(min(due))
            if sum(taken) == draw:
                return number, taken
            taken[number] += 1

    def _drawn(self, cursor: Cursor, number: int, taken: list[int]) -> int:
        return taken[number] + (cursor.passed_over[number] if cursor.passed_over else 0)

    def row(self, cursor: Cursor, ahead: int = 0) -> int:
        number, taken = self._turn(cursor.drawn + ahead)
        earlier = cursor.earlier[number] if cursor.earlier else []
        epoch, place, (size,) = _place(self._drawn(cursor, number, taken), earlier, [self.sizes[number]])
        inside = place if self.seed is None else int(_permutation(size, self.seed, epoch, number + 1)[place])
        return sum(self.sizes[:number]) + inside

    def _earlier(self, cursor: Cursor, old_sizes: list[int]) -> list[list[Growth]]:
        _, taken = self._turn(cursor.drawn)
        return [
            _with_growth(cursor.earlier[number] if cursor.earlier else [], self._drawn(cursor, number, taken), [size])
            for number, size in enumerate(old_sizes)
        ]

    def past_unusable(self, cursor: Cursor) -> Cursor:
        """The same set fills the draw, so that rows which cannot be used do not shift the mix."""
        passed_over = list(cursor.passed_over) or [0] * len(self.sizes)
        passed_over[self._turn(cursor.drawn)[0]] += 1
        return replace(cursor, passed_over=passed_over)

    def candidates(self, cursor: Cursor) -> int:
        return self.sizes[self._turn(cursor.drawn)[0]]


def order_of(sizes: list[int], weights: list[float | None], seed: int | None) -> Order:
    if len(sizes) > 1 and any(weights):
        return WeightedOrder(sizes, [weight or 1.0 for weight in weights], seed)
    return Order(sizes, seed)
