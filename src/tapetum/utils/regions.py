"""Boxes inside a tensor, and where two of them meet."""

from collections.abc import Sequence
from typing import NamedTuple


class Box(NamedTuple):
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int], row: int = 0) -> "Box":
        """Whole in every axis but the first, where it starts at `row`."""
        return cls((row, *[0] * len(shape))[: len(shape)], tuple(shape))

    def along(self, axis: int, start: int, size: int) -> "Box":
        pairs = zip(self, (start, size), strict=True)
        return Box(*((*values[:axis], value, *values[axis + 1 :]) for values, value in pairs))

    def overlap(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.start, other.start))
        ends = [min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True)]
        shape = tuple(end - first for first, end in zip(start, ends, strict=True))
        return Box(start, shape) if all(size > 0 for size in shape) else None

    def within(self, outer: "Box | None" = None) -> tuple[slice, ...]:
        """Indexes a tensor that holds `outer`, or the whole."""
        origin = outer.start if outer else (0,) * len(self.start)
        return tuple(slice(a - b, a - b + n) for a, n, b in zip(*self, origin, strict=True))
