import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.fused.overlap import await_inputs, overlapped
from tapetum.kernels.types import FP8, FP8_LARGEST, LEAST_SCALE

_LARGEST = tl.constexpr(FP8_LARGEST)
_LEAST_SCALE = tl.constexpr(LEAST_SCALE)


@triton.jit
def quantize_rows(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For a float32 block. The conversion saturates."""
    scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True) / _LARGEST, _LEAST_SCALE)
    return (x / scale).to(tl.float8e4nv), scale


@triton.jit(do_not_specialize=["rows"])
def _quantize(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, rows: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live = (row < rows) & (column < WIDTH)
    code, scale = quantize_rows(tl.load(x + row * WIDTH + column, live, 0.0).to(tl.float32))
    tl.store(codes + row * WIDTH + column, code, live)
    tl.store(scales + row, scale, row < rows)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    width = x.shape[-1]
    block = triton.next_power_of_2(width)
    height = max(1, 2048 // block)
    codes = torch.empty_like(x, dtype=FP8)
    scales = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    rows = scales.numel()
    _quantize[(triton.cdiv(rows, height),)](x, codes, scales, rows, width, height, block, num_warps=8, **overlapped(x))
    return codes, scales
