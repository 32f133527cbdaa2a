from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.fused.overlap import await_inputs, overlapped

BACKWARD_PROGRAMS = 264


@triton.jit(do_not_specialize=["rows"])
def _forward(
    x: tl.tensor, stream: tl.tensor, weight: tl.tensor, out: tl.tensor, total: tl.tensor, kept: tl.tensor, rows: int,
    EPS: tl.constexpr, OFFSET: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at = row * WIDTH + column
    live = (row < rows) & (column < WIDTH)
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32) + OFFSET
    value = tl.load(x + at, live, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        value += tl.load(x + part * rows * WIDTH + at, live, 0.0)
    if stream is not None:
        value += tl.load(stream + at, live, 0.0).to(tl.float32)
        tl.store(total + at, value, live)
    if kept is not None:
        tl.store(kept + at, value, live)
    tl.store(out + at, value * tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / WIDTH + EPS) * gain, live)


@triton.jit
def norm_backward(
    x: tl.tensor, grad: tl.tensor, gain: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For a block of rows: the gradient of the input, and each row's share of the weight's."""
    inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPS)
    unit = x * inverse
    scaled = grad * gain
    return inverse * (scaled - unit * (tl.sum(scaled * unit, 1, keep_dims=True) / WIDTH)), grad * unit


@triton.jit(do_not_specialize=["rows"])
def _backward(
    total: tl.tensor, weight: tl.tensor, grad_out: tl.tensor, grad_total: tl.tensor, grad_x: tl.tensor,
    grad_stream: tl.tensor, grad_weight: tl.tensor, rows: int,
    EPS: tl.constexpr, OFFSET: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32) + OFFSET
    summed = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        at = row * WIDTH + column
        live = (row < rows) & (column < WIDTH)
        x = tl.load(total + at, live, 0.0).to(tl.float32)
        grad, share = norm_backward(x, tl.load(grad_out + at, live, 0.0).to(tl.float32), gain, EPS, WIDTH)
        if grad_total is not None:
            grad += tl.load(grad_total + at, live, 0.0).to(tl.float32)
        tl.store(grad_x + at, grad, live)
        if grad_stream is not None:
            tl.store(grad_stream + at, grad, live)
        summed += share
    tl.store(grad_weight + tl.program_id(0) * WIDTH + column, tl.sum(summed, 0, keep_dims=True), column < WIDTH)


def row_tile(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "ROWS": max(1, 2048 // block), "num_warps": 8}


class AddRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, stream: Tensor | None, weight: Tensor, eps: float, offset: float, dtype: torch.dtype,
        training: bool,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        x, tile, total, kept = x.contiguous(), row_tile(x.shape[-1]), None, None
        out = x.new_empty(x.shape[-2:], dtype=dtype)
        if stream is not None:
            stream = stream.contiguous()
            total = torch.empty_like(out, dtype=torch.float32)
            kept = torch.empty_like(out) if training else None  # the backward pass needs no more than bf16
        _forward[(triton.cdiv(len(out), tile["ROWS"]),)](
            x, stream, weight, out, total, kept, len(out), eps, offset, x.numel() // out.numel(), **tile,
            **overlapped(out),
        )  # fmt: skip
        ctx.save_for_backward(x if kept is None else kept, weight)
        ctx.settings = eps, offset
        return out, total

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        tile = row_tile(total.shape[1])
        needs = ctx.needs_input_grad
        programs = min(triton.cdiv(len(total), tile["ROWS"]), BACKWARD_PROGRAMS)
        grad = torch.empty_like(total)
        shares = total.new_empty((programs, len(weight)), dtype=torch.float32)
        grad_stream = torch.empty_like(total, dtype=torch.float32) if needs[1] else None
        grad_total = None if grad_total is None else grad_total.contiguous()
        _backward[(programs,)](
            total,
            weight,
            grad_out.contiguous(),
            grad_total,
            grad,
            grad_stream,
            shares,
            len(total),
            *ctx.settings,
            **tile,
            STAGES=2 if tile["BLOCK"] <= 4096 else 1,  # the next rows wait in shared memory
        )
        return grad, grad_stream, shares.sum(0) if needs[2] else None, None, None, None, None
