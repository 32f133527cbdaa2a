from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.fused.overlap import await_inputs, overlapped

_BLOCK = 1024


@triton.jit
def _swiglu(
    gate: tl.tensor, up: tl.tensor, factors: tl.tensor, out: tl.tensor, grad_gate: tl.tensor, grad_up: tl.tensor,
    grad_factors: tl.tensor, GATE_STRIDE: tl.constexpr, UP_STRIDE: tl.constexpr, GRAD_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Forward, or backward when given places for the gradients: `out` is then the output's gradient."""
    await_inputs(EARLY)
    blocks = tl.cdiv(WIDTH, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    g = tl.load(gate + row * GATE_STRIDE + column, live, 0.0).to(tl.float32)
    u = tl.load(up + row * UP_STRIDE + column, live, 0.0).to(tl.float32)
    opened = tl.sigmoid(g)
    factor = 1.0 if factors is None else tl.load(factors + row).to(tl.float32)
    if grad_gate is None:
        tl.store(out + row * WIDTH + column, g * opened * u * factor, live)
    else:
        grad = tl.load(out + row * WIDTH + column, live, 0.0).to(tl.float32)
        if factors is not None:
            tl.store(grad_factors + tl.program_id(0), tl.sum(grad * g * opened * u))
            grad *= factor
        tl.store(grad_gate + row * GRAD_STRIDE + column, grad * u * opened * (1 + g * (1 - opened)), live)
        tl.store(grad_up + row * GRAD_STRIDE + column, grad * g * opened, live)


def _halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor, ...]:
    return gate.chunk(2, 1) if up is None else (gate, up)


def _launch(gate: Tensor, up: Tensor, factors: Tensor | None, out: Tensor, *grads: Any) -> None:
    rows, width = out.shape
    _swiglu[(rows * triton.cdiv(width, _BLOCK),)](
        gate, up, factors, out, *(grads or (None, None, None)), gate.stride(0), up.stride(0),
        grads[0].stride(0) if grads else 0, width, _BLOCK, **overlapped(out),
    )  # fmt: skip


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, factors: Tensor | None) -> Tensor:
        factors = None if factors is None else factors.contiguous()
        ctx.save_for_backward(gate, up, factors)
        gate, up = _halves(gate, up)
        out = gate.new_empty(gate.shape)
        _launch(gate, up, factors, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        gate, up, factors = ctx.saved_tensors
        grads = gate.new_empty(gate.shape), None if up is None else up.new_empty(up.shape)
        gate, up = _halves(gate, up)
        blocks = len(gate), triton.cdiv(gate.shape[1], _BLOCK)
        shares = None if factors is None else gate.new_empty(blocks, dtype=torch.float32)
        _launch(gate, up, factors, grad.contiguous(), *_halves(*grads), shares)
        return *grads, None if shares is None else shares.sum(1)
