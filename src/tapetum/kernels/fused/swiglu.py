from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.fused.overlap import await_inputs, overlapped

_BLOCK = 1024


@triton.jit
def _swiglu(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, grad_gate: tl.tensor, grad_up: tl.tensor,
    GATE_STRIDE: tl.constexpr, UP_STRIDE: tl.constexpr, GRAD_STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, EARLY: tl.constexpr,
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
    if grad_gate is None:
        tl.store(out + row * WIDTH + column, g * opened * u, live)
    else:
        grad = tl.load(out + row * WIDTH + column, live, 0.0).to(tl.float32)
        tl.store(grad_gate + row * GRAD_STRIDE + column, grad * u * opened * (1 + g * (1 - opened)), live)
        tl.store(grad_up + row * GRAD_STRIDE + column, grad * g * opened, live)


def _halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor, ...]:
    return gate.chunk(2, 1) if up is None else (gate, up)


def _launch(gate: Tensor, up: Tensor, out: Tensor, *grads: Tensor) -> None:
    rows, width = out.shape
    _swiglu[(rows * triton.cdiv(width, _BLOCK),)](
        gate, up, out, *(grads or (None, None)), gate.stride(0), up.stride(0), grads[0].stride(0) if grads else 0,
        width, _BLOCK, **overlapped(out),
    )  # fmt: skip


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up)
        gate, up = _halves(gate, up)
        out = gate.new_empty(gate.shape)
        _launch(gate, up, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        gate, up = ctx.saved_tensors
        grads = gate.new_empty(gate.shape), None if up is None else up.new_empty(up.shape)
        gate, up = _halves(gate, up)
        _launch(gate, up, grad.contiguous(), *_halves(*grads))
        return grads
