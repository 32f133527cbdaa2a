"""RMS norm, with the residual sum before it."""

from typing import NamedTuple

import torch
from torch import Tensor

from tapetum.kernels import use_triton


class Scale(NamedTuple):
    """An RMS norm that multiplies by `weight + offset`. Zero-centred norms have an offset of 1."""

    weight: Tensor
    eps: float
    offset: float


def plain_rms_norm(x: Tensor, scale: Scale) -> Tensor:
    wide = x.float()
    unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + scale.eps)
    return (unit * (scale.weight.float() + scale.offset)).to(x.dtype)


def add_to_stream(x: Tensor, stream: Tensor | None) -> Tensor:
    """`x` may come as [parts, rows, width], the unsummed result of `linear_in_parts`."""
    if stream is None:
        return x
    return x + stream if x.dim() == 2 else (x.sum(0) + stream).to(stream.dtype)


def plain_add_rms_norm(x: Tensor, stream: Tensor | None, scale: Scale) -> tuple[Tensor, Tensor]:
    stream = add_to_stream(x, stream)
    return plain_rms_norm(stream, scale), stream


def add_rms_norm(x: Tensor, stream: Tensor | None, scale: Scale) -> tuple[Tensor, Tensor]:
    """The norm of `x + stream`, and that sum."""
    if not use_triton(x):
        return plain_add_rms_norm(x, stream, scale)
    from tapetum.kernels.fused.norm import AddRmsNorm

    normed, total = AddRmsNorm.apply(x, stream, *scale)
    return normed, x if stream is None else total
