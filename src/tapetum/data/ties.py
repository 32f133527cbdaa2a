"""`data.select=history`: a row whose groups keep tying, as when it is always or never solved, sits out epochs.

The record is a byte a row: the number of its last groups in a row that tied.
"""

import zlib
from collections.abc import Iterable

import numpy as np

# By its ties, a row is drawn in one of this many epochs. Each divides the next, so none waits longer than the last.
PERIODS = (1, 2, 4, 8)


def sits_out(ties: bytes, row: int, epoch: int) -> bool:
    """Rows are out of phase with each other, so that every epoch has its share of them."""
    return bool(ties) and (epoch + zlib.crc32(b"%d" % row)) % PERIODS[ties[row]] > 0


def with_groups(ties: bytes, outcomes: Iterable[tuple[int, bool]]) -> bytes:
    """The record after more groups, each given as its row and whether it tied."""
    counts = bytearray(ties)
    for row, tied in outcomes:
        counts[row] = min(counts[row] + 1, len(PERIODS) - 1) if tied else 0
    return bytes(counts)


def with_appended_rows(ties: bytes, old_sizes: list[int], sizes: list[int]) -> bytes:
    sets = np.split(np.frombuffer(ties, np.uint8), np.cumsum(old_sizes)[:-1])
    return b"".join(own.tobytes().ljust(size, b"\0") for own, size in zip(sets, sizes, strict=True))
