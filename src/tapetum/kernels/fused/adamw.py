import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.types import Step

_BLOCK = 1024


@triton.jit
def _adamw(
    weight: tl.tensor, remainder: tl.tensor, grad: tl.tensor, mean: tl.tensor, square: tl.tensor, size: int,
    grad_scale: float, rate1: float, rate2: float, shrink: float, lr: float, correction: float, eps: float,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < size
    bits = (tl.load(weight + at, live, 0).to(tl.int32) << 16) + tl.load(remainder + at, live, 0)
    g = tl.load(grad + at, live, 0.0) * grad_scale
    m = tl.load(mean + at, live, 0.0)
    v = tl.load(square + at, live, 0.0)
    m = m + rate1 * (g - m)
    v = v + rate2 * (g * g - v)
    master = bits.to(tl.float32, bitcast=True)
    master -= shrink * master + lr * m / (tl.sqrt(v) / correction + eps)
    bits = master.to(tl.int32, bitcast=True)
    high = (bits + 0x8000) >> 16
    tl.debug_barrier()  # the stores below may be laid out over the threads otherwise than the loads
    tl.store(weight + at, high, live)
    tl.store(remainder + at, bits - (high << 16), live)
    tl.store(mean + at, m, live)
    tl.store(square + at, v, live)
    tl.store(grad + at, 0.0, live)


def adamw_step(weight: Tensor, remainder: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: Step) -> None:
    beta1, beta2 = step.betas
    _adamw[(triton.cdiv(grad.numel(), _BLOCK),)](
        weight.view(torch.int16), remainder, grad, mean, square, grad.numel(), step.grad_scale, 1 - beta1, 1 - beta2,
        step.lr * step.weight_decay, step.lr / (1 - beta1**step.number), math.sqrt(1 - beta2**step.number), step.eps,
        _BLOCK,
    )  # fmt: skip
