"""The delta net's short causal convolution, with its SiLU. `weight` is [channels, 1, width]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tapetum.kernels import use_triton


def windows(x: Tensor, parents: Tensor, ends: Tensor, width: int) -> Tensor:
    """The last `width` inputs up to each of `ends`, oldest first, with zeros before a prompt's start."""
    padded = F.pad(x, (0, 0, 0, 1))
    taps = []
    for _ in range(width):
        taps.append(padded.index_select(0, ends % len(padded)))
        ends = parents[ends]
    return torch.stack(taps[::-1], 1)


def _mix(inputs: Tensor, weight: Tensor) -> Tensor:
    return F.silu((inputs.float() * weight[:, 0].T.float()).sum(1)).to(inputs.dtype)


def eager_tree_convolution(x: Tensor, weight: Tensor, parents: Tensor) -> Tensor:
    return _mix(windows(x, parents, torch.arange(len(x), device=x.device), weight.shape[-1]), weight)


def tree_convolution(x: Tensor, weight: Tensor, parents: Tensor) -> Tensor:
    """Each token is mixed with its ancestors, so a branch reaches into its own prompt and nothing else."""
    if not use_triton(x):
        return eager_tree_convolution(x, weight, parents)
    from tapetum.kernels.fused.convolution import TreeConvolution

    return TreeConvolution.apply(x, weight, parents)


def eager_convolution_step(x: Tensor, weight: Tensor, states: Tensor, slots: Tensor) -> Tensor:
    inputs = torch.cat([states[slots], x[:, None]], 1)
    states[slots] = inputs[:, 1:]
    return _mix(inputs, weight)


def convolution_step(x: Tensor, weight: Tensor, states: Tensor, slots: Tensor) -> Tensor:
    """One more token a row. `states[slots]`, [rows, width - 1, channels], moves on in place."""
    if not use_triton(x):
        return eager_convolution_step(x, weight, states, slots)
    from tapetum.kernels.fused import convolution

    return convolution.convolution_step(x, weight, states, slots)
