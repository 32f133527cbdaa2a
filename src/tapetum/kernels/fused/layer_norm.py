from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.fused.norm import BACKWARD_PROGRAMS, row_tile


@triton.jit
def _standardized(
    at: tl.tensor, live: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A block of rows, and the inverses of their deviations."""
    x = tl.load(at, live, 0.0).to(tl.float32)
    centred = tl.where(live, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / WIDTH + EPS)
    return centred * inverse, inverse


@triton.jit(do_not_specialize=["rows"])
def _forward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, rows: int,
    EPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at = row * WIDTH + column
    live = (row < rows) & (column < WIDTH)
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    shift = tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32)
    unit, _ = _standardized(x + at, live, EPS, WIDTH)
    tl.store(out + at, unit * gain + shift, live)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    x: tl.tensor, weight: tl.tensor, grad_out: tl.tensor, grad_x: tl.tensor, shares: tl.tensor, rows: int,
    EPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Each program leaves its `shares` of the weight's gradient and of the bias's."""
    column = tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    for_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    for_bias = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        at = row * WIDTH + column
        live = (row < rows) & (column < WIDTH)
        unit, inverse = _standardized(x + at, live, EPS, WIDTH)
        grad = tl.load(grad_out + at, live, 0.0).to(tl.float32)
        scaled = grad * gain
        along = tl.sum(scaled, 1, keep_dims=True) + unit * tl.sum(scaled * unit, 1, keep_dims=True)
        tl.store(grad_x + at, inverse * (scaled - along / WIDTH), live)
        for_weight += grad * unit
        for_bias += grad
    own = shares + tl.program_id(0) * 2 * WIDTH + column
    tl.store(own, tl.sum(for_weight, 0, keep_dims=True), column < WIDTH)
    tl.store(own + WIDTH, tl.sum(for_bias, 0, keep_dims=True), column < WIDTH)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        out = torch.empty_like(x)
        tile = row_tile(x.shape[1])
        _forward[(triton.cdiv(len(x), tile["ROWS"]),)](x, weight, bias, out, len(x), eps, **tile)
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        tile = row_tile(x.shape[1])
        programs = min(triton.cdiv(len(x), tile["ROWS"]), BACKWARD_PROGRAMS)
        grad = torch.empty_like(x)
        shares = x.new_empty((programs, 2, len(weight)), dtype=torch.float32)
        stages = 3 if tile["BLOCK"] <= 2048 else 1  # the next rows wait in shared memory
        _backward[(programs,)](x, weight, grad_out.contiguous(), grad, shares, len(x), ctx.eps, **tile, STAGES=stages)
        return grad, *shares.sum(0), None
