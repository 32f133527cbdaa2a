"""Arrays on the host."""

from collections.abc import Sequence

import numpy as np

from tapetum.types import Array


def pad(rows: Sequence[Array], value: int, left: bool = False, multiple: int = 1) -> Array:
    """The width is the longest row's, rounded up to a `multiple`."""
    width = -(-max(map(len, rows)) // multiple) * multiple
    padded = np.full((len(rows), width), value, np.int64)
    for target, row in zip(padded, rows, strict=True):
        start = width - len(row) if left else 0
        target[start : start + len(row)] = row
    return padded
