import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.types import PAGE, Reads


@triton.jit(do_not_specialize=["table_stride"])
def _advance(
    tables: tl.tensor, lengths: tl.tensor, positions: tl.tensor, frequencies: tl.tensor, places: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, table_stride: int, gain: float, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    column = tl.arange(0, BLOCK)
    length = tl.load(lengths + row)
    position = tl.load(positions + row)
    angles = position.to(tl.float32) * tl.load(frequencies + column, column < SIZE, 0.0)
    tl.store(cos + row * SIZE + column, tl.cos(angles) * gain, column < SIZE)
    tl.store(sin + row * SIZE + column, tl.sin(angles) * gain, column < SIZE)
    tl.store(places + row, tl.load(tables + row * table_stride + length // PAGE).to(tl.int64) * PAGE + length % PAGE)
    tl.store(lengths + row, length + 1)
    tl.store(positions + row, position + 1)


def advance(reads: Reads, positions: Tensor, frequencies: Tensor, gain: float) -> tuple[Tensor, Tensor, Tensor]:
    rows = len(positions)
    size = len(frequencies)
    places = torch.empty_like(positions)
    cos, sin = frequencies.new_empty((2, rows, size))
    # One warp a row, so that no thread reads a counter which another has already raised.
    _advance[(rows,)](
        reads.tables, reads.lengths, positions, frequencies, places, cos, sin, reads.tables.stride(0), float(gain),
        size, triton.next_power_of_2(size), PAGE, num_warps=1,
    )  # fmt: skip
    return places, cos, sin
