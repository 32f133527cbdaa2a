from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.fused.overlap import await_inputs, overlapped

_ROWS = 16
_BLOCK = 128


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    x: tl.tensor, weight: tl.tensor, parents: tl.tensor, out: tl.tensor, grad_x: tl.tensor, grad_weight: tl.tensor,
    tokens: int, STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Forward, or backward when given places for the gradients: `out` is then the output's gradient."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = channel < CHANNELS
    source = tl.where(token < tokens, token, -1)
    mixed = tl.zeros((ROWS, BLOCK), tl.float32)
    for back in tl.static_range(WIDTH):
        tap = tl.load(weight + channel * WIDTH + (WIDTH - 1 - back), inside, 0.0).to(tl.float32)
        mixed += tl.load(x + source * STRIDE + channel, (source >= 0) & inside, 0.0).to(tl.float32) * tap
        source = tl.load(parents + source, source >= 0, -1)
    opened = tl.sigmoid(mixed)
    at = out + token * CHANNELS + channel
    live = (token < tokens) & inside
    if grad_x is None:
        tl.store(at, mixed * opened, live)
    else:
        grad = tl.load(at, live, 0.0).to(tl.float32) * opened * (1 + mixed * (1 - opened))
        source = tl.where(token < tokens, token, -1)
        for back in tl.static_range(WIDTH):
            tap = tl.load(weight + channel * WIDTH + (WIDTH - 1 - back), inside, 0.0).to(tl.float32)
            seen = (source >= 0) & inside
            # A prompt's last tokens feed every branch, so several programs add to them.
            tl.atomic_add(grad_x + source * CHANNELS + channel, grad * tap, seen, sem="relaxed")
            share = tl.sum(grad * tl.load(x + source * STRIDE + channel, seen, 0.0).to(tl.float32), 0, keep_dims=True)
            tl.store(grad_weight + (tl.program_id(0) * WIDTH + (WIDTH - 1 - back)) * CHANNELS + channel, share, inside)
            source = tl.load(parents + source, source >= 0, -1)


def _launch(x: Tensor, weight: Tensor, parents: Tensor, out: Tensor, *grads: Tensor | None) -> None:
    tokens, channels = x.shape
    _convolve[(triton.cdiv(tokens, _ROWS), triton.cdiv(channels, _BLOCK))](
        x, weight, parents, out, *grads, tokens, x.stride(0), channels, weight.shape[-1], _ROWS, _BLOCK
    )


class TreeConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, parents: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, parents)
        out = x.new_empty(x.shape)
        _launch(x, weight, parents, out, None, None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, parents = ctx.saved_tensors
        grad_x = x.new_zeros(x.shape, dtype=torch.float32)
        shares = grad_x.new_empty((triton.cdiv(len(x), _ROWS), weight.shape[-1], x.shape[1]))
        _launch(x, weight, parents, grad.contiguous(), grad_x, shares)
        return grad_x.to(x.dtype), shares.sum(0).T[:, None], None


@triton.jit
def _step(
    x: tl.tensor, weight: tl.tensor, states: tl.tensor, slots: tl.tensor, out: tl.tensor,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(EARLY)
    row = tl.program_id(0)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < CHANNELS
    state = states + tl.load(slots + row).to(tl.int64) * (WIDTH - 1) * CHANNELS + channel
    newer = tl.load(x + row * STRIDE + channel, inside, 0.0)
    mixed = newer.to(tl.float32) * tl.load(weight + channel * WIDTH + (WIDTH - 1), inside, 0.0).to(tl.float32)
    for age in tl.static_range(WIDTH - 2, -1, -1):
        older = tl.load(state + age * CHANNELS, inside, 0.0)
        mixed += older.to(tl.float32) * tl.load(weight + channel * WIDTH + age, inside, 0.0).to(tl.float32)
        tl.store(state + age * CHANNELS, newer, inside)
        newer = older
    tl.store(out + row * CHANNELS + channel, mixed * tl.sigmoid(mixed), inside)


def convolution_step(x: Tensor, weight: Tensor, states: Tensor, slots: Tensor) -> Tensor:
    rows, channels = x.shape
    out = x.new_empty(x.shape)
    _step[(rows, triton.cdiv(channels, 1024))](
        x, weight, states, slots, out, x.stride(0), channels, weight.shape[-1], 1024, **overlapped(x)
    )
    return out
