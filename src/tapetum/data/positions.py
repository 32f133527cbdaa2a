"""M-RoPE positions of a prompt, from its placeholders and the grids of its media."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapetum.errors import RowError
from tapetum.types import Array, text_positions


class Grid(NamedTuple):
    """One run of placeholders, in tokens."""

    time: int
    height: int
    width: int
    time_step: float = 1.0  # positions between two of its frames


def mrope_positions(is_placeholder: Array, grids: Sequence[Grid]) -> Array:
    """[3, tokens] of time, height and width. Text counts on from the largest position before it."""
    positions = np.empty((3, len(is_placeholder)), np.int64)
    places = np.flatnonzero(is_placeholder)
    needed = sum(grid.time * grid.height * grid.width for grid in grids)
    if needed != len(places):
        raise RowError(f"the prompt has {len(places)} media placeholders, and its {len(grids)} grid(s) cover {needed}")
    done = used = following = 0
    for grid in grids:
        block = np.indices(grid[:3]).reshape(3, -1)
        block[0] = block[0].astype(np.float32) * np.float32(grid.time_step)  # float32, to round as transformers does
        start = places[used]
        size = block.shape[1]
        if places[used + size - 1] != start + size - 1:
            raise RowError(f"a grid of {grid[:3]} does not match its run of placeholders")
        positions[:, done:start] = following + text_positions(start - done)
        following += start - done
        positions[:, start : start + size] = following + block
        done = start + size
        used = used + size
        following = following + block.max() + 1
    positions[:, done:] = following + text_positions(len(is_placeholder) - done)
    return positions
