import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.types import PAGE, Reads, Rows


@triton.jit(do_not_specialize=["table_stride"])
def _advance(
    tables: tl.tensor, lengths: tl.tensor, tokens: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    remaining: tl.tensor, is_stop: tl.tensor, frequencies: tl.tensor, places: tl.tensor, cos: tl.tensor,
    sin: tl.tensor, table_stride: int, gain: float, SIZE: tl.constexpr, BLOCK: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    column = tl.arange(0, BLOCK)
    left = tl.load(remaining + row)
    live = (left > 0) & (tl.load(is_stop + tl.load(tokens + row)) == 0)
    length = tl.where(live, tl.load(lengths + row), 0)
    position = tl.load(positions + row)
    angles = position.to(tl.float32) * tl.load(frequencies + column, column < SIZE, 0.0)
    tl.store(cos + row * SIZE + column, tl.cos(angles) * gain, column < SIZE)
    tl.store(sin + row * SIZE + column, tl.sin(angles) * gain, column < SIZE)
    page = tl.load(tables + row * table_stride + length // PAGE, live, 0)
    tl.store(places + row, page.to(tl.int64) * PAGE + length % PAGE)
    tl.store(lengths + row, length + 1)
    tl.store(positions + row, position + 1)
    tl.store(slots + row, tl.load(slots + row, live, 0))
    tl.store(remaining + row, tl.where(live, left - 1, 0))


def advance(
    reads: Reads, rows: Rows, is_stop: Tensor, frequencies: Tensor, gain: float
) -> tuple[Tensor, Tensor, Tensor]:
    size = len(frequencies)
    places = torch.empty_like(rows.positions)
    cos, sin = frequencies.new_empty((2, len(places), size))
    # One warp a row, so that no thread reads a counter which another has already raised.
    _advance[(len(places),)](
        reads.tables, reads.lengths, *rows, is_stop.view(torch.uint8), frequencies, places, cos, sin,
        reads.tables.stride(0), float(gain), size, triton.next_power_of_2(size), PAGE, num_warps=1,
    )  # fmt: skip
    return places, cos, sin
