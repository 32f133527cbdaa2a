"""The experts' products. Where each group ends is read on the device, so a CUDA graph can hold them on any GPU."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.fused.overlap import await_inputs, overlapped

_FEW_ROWS = 32  # for each expert, on average


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int
    warps: int


_FLOAT32 = Tile(32, 64, 32, 2, 4)
_FEW = Tile(32, 128, 64, 4, 4)
_MANY = Tile(128, 128, 64, 3, 4)
_MANY_ON_HOPPER = Tile(128, 256, 64, 4, 8)  # it takes 192 KiB of shared memory


def choose_tile(x: Tensor, rows_each: int) -> Tile:
    if x.dtype == torch.float32:
        return _FLOAT32
    if rows_each <= _FEW_ROWS:
        return _FEW
    return _MANY_ON_HOPPER if torch.cuda.get_device_capability(x.device)[0] in (9, 10) else _MANY


def _fan(x: Tensor) -> int:
    """How many neighbouring choices read one row of memory."""
    return x.shape[1] if x.stride(1) == 0 else 1


def _dense(x: Tensor) -> Tensor:
    return x[:, 0].contiguous()[:, None].expand_as(x) if _fan(x) > 1 else x.contiguous()


@triton.jit
def _product(
    x: tl.tensor, weights: tl.tensor, order: tl.tensor, ends: tl.tensor, out: tl.tensor, FAN: tl.constexpr,
    COUNT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, EXPERT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Neighbouring programs share their rows, and then their expert, so both stay in L2."""
    await_inputs(EARLY)
    blocks = tl.cdiv(OUTPUTS, COLUMNS)
    tile = tl.program_id(0) // blocks
    experts = tl.arange(0, EXPERTS)
    stops = tl.load(ends + experts, experts < COUNT, 0)
    starts = tl.load(ends + experts - 1, (experts > 0) & (experts < COUNT), 0)
    tiles = tl.cdiv(stops - starts, ROWS)
    earlier = tl.cumsum(tiles) - tiles
    own = (earlier <= tile) & (tile < earlier + tiles)
    stop = tl.sum(tl.where(own, stops, 0))
    if stop == 0:  # the grid is that of the least favourable sizes
        return
    expert = tl.sum(tl.where(own, experts, 0)).to(tl.int64)
    place = tl.sum(tl.where(own, starts + (tile - earlier) * ROWS, 0)) + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inner = tl.arange(0, DEPTH)
    # Past an edge other rows and columns are read, which spares the loop its masks.
    row = tl.load(order + tl.minimum(place, stop - 1))
    x += row // FAN * INPUTS + inner[None, :]
    read = column if OUTPUTS % COLUMNS == 0 else column % OUTPUTS
    weights += expert * EXPERT_STRIDE + read * OUTPUT_STRIDE + inner[:, None] * INPUT_STRIDE
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        if INPUTS % DEPTH == 0:
            left, right = tl.load(x + first), tl.load(weights + first * INPUT_STRIDE)
        else:
            left = tl.load(x + first, first + inner[None, :] < INPUTS, 0.0)
            right = tl.load(weights + first * INPUT_STRIDE, first + inner[:, None] < INPUTS, 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(out + row * OUTPUTS + column, total, (place < stop) & (column < OUTPUTS))


def product(x: Tensor, weights: Tensor, order: Tensor, ends: Tensor) -> Tensor:
    count, outputs, _ = weights.shape
    tile = choose_tile(x, len(order) // count)
    out = x.new_empty(*x.shape[:2], outputs)
    tiles = min(len(order), len(order) // tile.rows + count)
    _product[(tiles * triton.cdiv(outputs, tile.columns),)](
        x, weights, order, ends, out, _fan(x), *weights.shape, *weights.stride(), triton.next_power_of_2(count),
        *tile[:3], num_stages=tile.stages, num_warps=tile.warps, **overlapped(x),
    )  # fmt: skip
    return out


@triton.jit
def _add_weight_gradient(
    x: tl.tensor, grad: tl.tensor, ends: tl.tensor, total: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(2)
    start = tl.load(ends + expert - 1, expert > 0, 0)
    stop = tl.load(ends + expert)
    if start == stop:
        return
    output = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = start.to(tl.int64) + tl.arange(0, DEPTH)
    summed = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(tl.cdiv(stop - start, DEPTH)):
        left = tl.load(grad + row[None, :] * OUTPUTS + output, (row[None, :] < stop) & (output < OUTPUTS), 0.0)
        right = tl.load(x + row[:, None] * INPUTS + column, (row[:, None] < stop) & (column < INPUTS), 0.0)
        summed = tl.dot(left, right, summed, input_precision="ieee")
        row += DEPTH
    total += (expert.to(tl.int64) * OUTPUTS + output) * INPUTS + column
    live = (output < OUTPUTS) & (column < INPUTS)
    tl.store(total, tl.load(total, live).to(tl.float32) + summed, live)


def _sorted(x: Tensor, order: Tensor) -> Tensor:
    return x[:, 0].index_select(0, order // _fan(x)) if _fan(x) > 1 else x.flatten(0, 1).index_select(0, order)


def add_weight_gradient(total: Tensor, x: Tensor, grad: Tensor, order: Tensor, ends: Tensor) -> None:
    count, outputs, inputs = total.shape
    assert total.is_contiguous()
    tile = _FLOAT32 if x.dtype == torch.float32 else _MANY
    _add_weight_gradient[(triton.cdiv(inputs, tile.columns), triton.cdiv(outputs, tile.rows), count)](
        _sorted(x, order), _sorted(grad, order), ends, total, outputs, inputs, *tile[:3], num_stages=tile.stages,
        num_warps=tile.warps,
    )  # fmt: skip


class GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, order: Tensor, ends: Tensor, buffer: Tensor | None) -> Tensor:
        x = _dense(x)
        # A layer is recomputed up to the last tensor that it saved, so frozen experts save none.
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        ctx.weights, ctx.groups, ctx.buffer = weights, (order, ends), buffer
        return product(x, weights, order, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        (x,), weights = ctx.saved_tensors, ctx.weights
        grad = _dense(grad)
        fresh = None
        if x is not None:
            fresh = weights.new_zeros(weights.shape) if ctx.buffer is None else None
            add_weight_gradient(ctx.buffer if fresh is None else fresh, x, grad, *ctx.groups)
        return product(grad, weights.mT, *ctx.groups), fresh, None, None, None
