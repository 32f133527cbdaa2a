from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.fused.fp8 import quantize_rows
from tapetum.kernels.fused.norm import norm_backward
from tapetum.kernels.fused.overlap import await_inputs, overlapped
from tapetum.kernels.types import KeysValues, Scale

_BACKWARD_PROGRAMS = 1056
_PER_WARP = 1024
_LOADED_TOKENS = 32


@triton.jit
def _partners(at: tl.tensor, live: tl.tensor, column: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """What stands in the other half of the rotated span. Two masked loads stay vectorised; a gather would not."""
    above = tl.load(at + HALF, live & (column < HALF), 0.0).to(tl.float32)
    return above + tl.load(at - HALF, live & (column >= HALF) & (column < 2 * HALF), 0.0).to(tl.float32)


@triton.jit
def _angles(
    cos: tl.tensor, sin: tl.tensor, token: tl.tensor, column: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    at = token * 2 * HALF + column
    rotated = column < 2 * HALF
    sine = tl.load(sin + at, rotated, 0.0)
    return tl.load(cos + at, rotated, 1.0), tl.where(column < HALF, -sine, sine)


@triton.jit
def _norm_rotate(
    at: tl.tensor, live: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor, token: tl.tensor,
    column: tl.tensor, EPS: tl.constexpr, OFFSET: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    x = tl.load(at, live, 0.0).to(tl.float32)
    partner = _partners(at, live, column, HALF)
    cosine, sine = _angles(cos, sin, token, column, HALF)
    if weight is not None:
        inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + EPS)
        x *= inverse * (tl.load(weight + column, column < SIZE, 0.0).to(tl.float32) + OFFSET)
        partner *= inverse * (_partners(weight + column, column < SIZE, column, HALF) + OFFSET)
    return x * cosine + partner * sine


@triton.jit
def _forward(
    x: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor,
    TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, EPS: tl.constexpr, OFFSET: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live = (head < HEADS) & (column < SIZE)
    at = x + token * TOKEN_STRIDE + head * HEAD_STRIDE + column
    rotated = _norm_rotate(at, live, weight, cos, sin, token, column, EPS, OFFSET, SIZE, HALF)
    tl.store(out + (token * HEADS + head) * SIZE + column, rotated, live)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    x: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor, grad_out: tl.tensor, grad_x: tl.tensor,
    grad_weight: tl.tensor, tokens: int, GRAD_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, EPS: tl.constexpr, OFFSET: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live = (head < HEADS) & (column < SIZE)
    summed = tl.zeros((ROWS, BLOCK), tl.float32)
    for index in tl.range(tl.program_id(0), tokens, tl.num_programs(0), num_stages=2 if ROWS * BLOCK <= 4096 else 1):
        token = index + tl.zeros((), tl.int64)
        at = (token * HEADS + head) * SIZE + column
        cosine, sine = _angles(cos, sin, token, column, HALF)
        grad = tl.load(grad_out + at, live, 0.0).to(tl.float32) * cosine
        grad -= _partners(grad_out + at, live, column, HALF) * sine
        if weight is not None:
            value = tl.load(x + token * TOKEN_STRIDE + head * HEAD_STRIDE + column, live, 0.0).to(tl.float32)
            gain = tl.load(weight + column, column < SIZE, 0.0).to(tl.float32) + OFFSET
            grad, share = norm_backward(value, grad, gain, EPS, SIZE)
            summed += share
        tl.store(grad_x + token * GRAD_STRIDE + head * SIZE + column, grad, live)
    if weight is not None:
        tl.store(grad_weight + tl.program_id(0) * SIZE + column, tl.sum(summed, 0, keep_dims=True), column < SIZE)


@triton.jit
def _rotate_and_store(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, cos: tl.tensor,
    sin: tl.tensor, out: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor, cache_stride: int,
    key_scales: tl.tensor, value_scales: tl.tensor,
    KV_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, KV_ROWS: tl.constexpr, EARLY: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, EPS: tl.constexpr, OFFSET: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(EARLY)
    if tl.program_id(1) == 0:
        _forward(q, q_weight, cos, sin, out, TOKEN_STRIDE, HEAD_STRIDE, EPS, OFFSET, HEADS, SIZE, HALF, ROWS, BLOCK)
    else:
        token = tl.program_id(0).to(tl.int64)
        head = tl.arange(0, KV_ROWS)[:, None].to(tl.int64)
        column = tl.arange(0, BLOCK)[None, :]
        live = (head < KV_HEADS) & (column < SIZE)
        at = token * KV_STRIDE + head * SIZE + column
        start = head * cache_stride + tl.load(slots + token) * SIZE
        place = start + column
        value = tl.load(v + at, live)
        key = _norm_rotate(k + at, live, k_weight, cos, sin, token, column, EPS, OFFSET, SIZE, HALF)
        if key_scales is not None:
            key, key_scale = quantize_rows(key)
            value, value_scale = quantize_rows(tl.where(live, value.to(tl.float32), 0.0))
            tl.store(key_scales + start // SIZE, key_scale, head < KV_HEADS)
            tl.store(value_scales + start // SIZE, value_scale, head < KV_HEADS)
        tl.store(keys + place, key, live)
        tl.store(values + place, value, live)


@triton.jit(do_not_specialize=["tokens"])
def _load(
    data: tl.tensor, scales: tl.tensor, slots: tl.tensor, out: tl.tensor, cache_stride: int, tokens: int,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    head = tl.program_id(1).to(tl.int64)  # the keys' heads, and then the values'
    column = tl.arange(0, BLOCK)[None, :]
    live = (token < tokens) & (column < SIZE)
    start = head * cache_stride + tl.load(slots + token, token < tokens, 0) * SIZE
    values = tl.load(data + start + column, live)
    if scales is not None:
        values = values.to(tl.float32) * tl.load(scales + start // SIZE)
    tl.store(out + ((head // KV_HEADS * tokens + token) * KV_HEADS + head % KV_HEADS) * SIZE + column, values, live)


def _layout(x: Tensor, cos: Tensor, eps: float, offset: float) -> dict[str, float]:
    _, heads, size = x.shape
    return {
        "TOKEN_STRIDE": x.stride(0), "HEAD_STRIDE": x.stride(1), "EPS": eps, "OFFSET": offset, "HEADS": heads,
        "SIZE": size, "HALF": cos.shape[1] // 2, "ROWS": triton.next_power_of_2(heads),
        "BLOCK": triton.next_power_of_2(size),
    }  # fmt: skip


def _warps(x: Tensor) -> int:
    return max(2, triton.next_power_of_2(x.shape[1]) * triton.next_power_of_2(x.shape[2]) // _PER_WARP)


def _fill_gradient(grad: Tensor, grad_out: Tensor, saved: Sequence[Tensor | None], layout: dict[str, float]) -> Tensor:
    """`saved` are the input, weight, cosines and sines. Gives each program's share of the weight's gradient."""
    tokens, _, size = grad.shape
    programs = min(tokens, _BACKWARD_PROGRAMS)
    shares = grad.new_empty((programs, size), dtype=torch.float32)
    _backward[(programs,)](
        *saved, grad_out.contiguous(), grad, shares, tokens, grad.stride(0), **layout, num_warps=_warps(grad)
    )
    return shares


class NormRotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float, offset: float
    ) -> Tensor:
        out = x.new_empty(x.shape)
        ctx.layout = _layout(x, cos, eps, offset)
        _forward[(len(x),)](x, weight, cos, sin, out, **ctx.layout, num_warps=_warps(out))
        ctx.save_for_backward(None if weight is None else x, weight, cos, sin)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad_out.new_empty(grad_out.shape)
        shares = _fill_gradient(grad, grad_out, ctx.saved_tensors, ctx.layout)
        return grad, None, None, shares.sum(0) if ctx.needs_input_grad[3] else None, None, None


class RotatePacked(torch.autograd.Function):
    """Its gradient is written in place, where autograd would join the three parts."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        qk = qkv[:, :2].flatten(1, 2)
        out = qk.new_empty(qk.shape)
        _forward[(len(qk),)](qk, None, cos, sin, out, **_layout(qk, cos, 0.0, 0.0), num_warps=_warps(out))
        ctx.save_for_backward(cos, sin)
        return *out.chunk(2, 1), qkv[:, 2]

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        grad = grad_q.new_empty((len(grad_q), 3, *grad_q.shape[1:]))
        for part, rotated in enumerate((grad_q, grad_k)):
            _fill_gradient(grad[:, part], rotated, (None, None, cos, sin), _layout(grad[:, part], cos, 0.0, 0.0))
        grad[:, 2] = grad_v
        return grad, None, None


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor, scales: tuple[Scale, Scale] | None, cos: Tensor, sin: Tensor,
    cache: KeysValues, slots: Tensor,
) -> Tensor:  # fmt: skip
    assert k.stride() == v.stride(), "keys and values are slices of one projection"
    q_weight, eps, offset = scales[0] if scales else (None, 0.0, 0.0)
    out = q.new_empty(q.shape)
    kv_heads = k.shape[1]
    kv_scales = (None, None) if cache.scales is None else cache.scales
    _rotate_and_store[(len(q), 2)](
        q, k, v, q_weight, scales[1].weight if scales else None, cos, sin, out, *cache.data, slots,
        cache.data.stride(1), *kv_scales, k.stride(0), kv_heads, triton.next_power_of_2(kv_heads),
        **_layout(q, cos, eps, offset), **overlapped(q),
    )  # fmt: skip
    return out


def load(cache: KeysValues, slots: Tensor, dtype: torch.dtype) -> Tensor:
    _, kv_heads, _, size = cache.data.shape
    out = cache.data.new_empty((2, len(slots), kv_heads, size), dtype=dtype)
    _load[(triton.cdiv(len(slots), _LOADED_TOKENS), 2 * kv_heads)](
        *cache, slots, out, cache.data.stride(1), len(slots), kv_heads, size, _LOADED_TOKENS,
        triton.next_power_of_2(size),
    )  # fmt: skip
    return out
