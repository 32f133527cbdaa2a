"""RMS norm, with the residual sum before it, and the vision towers' layer norm."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tapetum.kernels import use_triton
from tapetum.kernels.types import Scale


def eager_rms_norm(x: Tensor, scale: Scale) -> Tensor:
    gain = scale.weight.float() + scale.offset if scale.offset else scale.weight.float()
    wide = x.float()
    return (wide * (wide * wide).sum(-1, keepdim=True).mul_(1 / len(gain)).add_(scale.eps).rsqrt_() * gain).to(x.dtype)


def add_to_stream(x: Tensor, stream: Tensor | None) -> Tensor:
    """The residual stream is float32: its rounding would be the largest error of a bf16 model.

    `x` may come as [parts, rows, width], the unsummed result of `skinny_product`.
    """
    return x if stream is None else (x if x.dim() == 2 else x.sum(0)).float() + stream


def eager_add_rms_norm(x: Tensor, stream: Tensor | None, scale: Scale, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    stream = add_to_stream(x, stream)
    return eager_rms_norm(stream, scale).to(dtype), stream


def add_rms_norm(x: Tensor, stream: Tensor | None, scale: Scale, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The norm of `x + stream` in `dtype`, and that sum."""
    if not use_triton(x):
        return eager_add_rms_norm(x, stream, scale, dtype)
    from tapetum.kernels.fused.norm import AddRmsNorm

    normed, total = AddRmsNorm.apply(x, stream, *scale, dtype, torch.is_grad_enabled())
    return normed, x if stream is None else total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """`x` is [tokens, width]."""
    if not use_triton(x):
        return F.layer_norm(x, weight.shape, weight, bias, eps)
    from tapetum.kernels.fused.layer_norm import LayerNorm

    return LayerNorm.apply(x, weight, bias, eps)
