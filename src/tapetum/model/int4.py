"""Frozen weights in four bits: QLoRA's NF4, in bitsandbytes' format and by its kernels."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tapetum.utils.imports import hidden_module

BLOCK = 64  # values that share a scale
BYTES = 1 / 2 + 4 / BLOCK  # for each value


@cache
def _operations() -> Any:
    """On some CPUs the import would fetch a kernel from the hub, which is not needed here, and warn if it cannot."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    with hidden_module("kernels"):
        import bitsandbytes  # noqa: F401 - it registers them
    return torch.ops.bitsandbytes


class Packed(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.shape = weight.shape
        self.dtype = weight.dtype
        codes, scales = _operations().quantize_4bit(weight.detach(), BLOCK, "nf4", torch.uint8)
        self.codes = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)

    def unpack(self) -> Tensor:
        return (
            _operations()
            .dequantize_4bit(self.codes, self.scales, BLOCK, "nf4", self.shape, self.dtype)
            .view(self.shape)
        )

    def forward(self, x: Tensor, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """`product(x, weight)`, which is linear in `x`, and whose adjoint is that with the weight transposed."""
        return _Product.apply(x, self, product)


class _Product(torch.autograd.Function):
    """The backward pass unpacks the weight again, so that only one exists at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Packed, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ctx.packed = packed
        ctx.product = product
        return product(x, packed.unpack())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.product(grad.contiguous(), ctx.packed.unpack().mT), None, None


def pack(module: nn.Module, name: str) -> Packed:
    """The weight stays behind as a shape without memory. Whatever read it by mistake would get NaN."""
    weight = module.get_parameter(name)
    setattr(module, name, nn.Parameter(weight.new_full((), torch.nan).expand(weight.shape), requires_grad=False))
    return Packed(weight)
