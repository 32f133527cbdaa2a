"""Frozen weights in four bits: QLoRA's NF4, in bitsandbytes' format and by its kernels."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tapetum.kernels import FEW_ROWS
from tapetum.kernels.matmul import linear
from tapetum.kernels.types import NF4_BLOCK, Projection
from tapetum.utils.imports import hidden_module

BYTES = 1 / 2 + 4 / NF4_BLOCK  # for each value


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
        codes, scales = _operations().quantize_4bit(weight.detach(), NF4_BLOCK, "nf4", torch.uint8)
        self.codes = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)
        from bitsandbytes.functional import get_4bit_type  # only after `_operations` has imported it quietly

        self.levels = nn.Buffer(get_4bit_type("nf4", weight.device), persistent=False)

    def unpack(self) -> Tensor:
        return (
            _operations()
            .dequantize_4bit(self.codes, self.scales, NF4_BLOCK, "nf4", self.shape, self.dtype)
            .view(self.shape)
        )

    def projection(self) -> Projection:
        return Projection(self.codes.view(self.shape[0], -1), scales=self.scales, levels=self.levels)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.is_cuda and len(x) <= FEW_ROWS and not torch.is_grad_enabled():  # it need not unpack the weight
            out = _operations().gemm_4bit(x, self.codes, self.shape, self.scales, NF4_BLOCK, "nf4", None)
            return out if bias is None else out.add_(bias)
        return self(x, linear, bias)

    def forward(self, x: Tensor, product: Callable[..., Tensor], bias: Tensor | None = None) -> Tensor:
        """`product(x, weight)`, which is linear in `x`, and whose adjoint is that with the weight transposed."""
        return _Product.apply(x, self, product, bias)


class _Product(torch.autograd.Function):
    """The backward pass unpacks the weight again, so that only one exists at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Packed, product: Callable[..., Tensor], bias: Tensor | None) -> Tensor:
        ctx.packed = packed
        ctx.product = product
        out = product(x, packed.unpack()) if bias is None else product(x, packed.unpack(), bias)
        if out is bias:
            ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, Tensor | None]:
        grad_x = ctx.product(grad, ctx.packed.unpack().mT)
        return grad_x, None, None, grad if ctx.needs_input_grad[3] else None


def pack(module: nn.Module, name: str) -> Packed:
    """The weight stays behind as a shape without memory. Whatever read it by mistake would get NaN."""
    weight = module.get_parameter(name)
    setattr(module, name, nn.Parameter(weight.new_full((), torch.nan).expand(weight.shape), requires_grad=False))
    return Packed(weight)
