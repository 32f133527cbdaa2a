"""Eight-bit floats with a scale for each row. A scale comes from its own row, so nothing is ever out of range."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tapetum.kernels import use_triton
from tapetum.kernels.types import FP8, FP8_LARGEST, LEAST_SCALE


def eager_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.float()
    scales = (wide.abs().amax(-1, keepdim=True) / FP8_LARGEST).clamp_(min=LEAST_SCALE)
    return (wide / scales).clamp_(-FP8_LARGEST, FP8_LARGEST).to(FP8), scales


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes of the same shape, and float32 scales whose last dimension is 1."""
    if not use_triton(x):
        return eager_quantize(x)
    from tapetum.kernels.fused import fp8

    return fp8.quantize(x)


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """In float32. The codes may be viewed as bytes, which is how PyTorch can index them."""
    return codes.view(FP8).float() * scales


def eager_linear(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return F.linear(dequantize(*eager_quantize(x)), dequantize(codes, scales)).to(x.dtype)


def scaled_product(x_codes: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return torch._scaled_mm(x_codes, codes.T, x_scales, scales.T, out_dtype=torch.bfloat16)


def linear(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """`x` is quantised too, as the tensor cores need. Both of the weight's sizes must be multiples of 16."""
    if not x.is_cuda:
        return eager_linear(x, codes, scales)
    return scaled_product(*quantize(x), codes, scales).to(x.dtype)
