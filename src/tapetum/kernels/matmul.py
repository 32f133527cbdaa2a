"""Matrix products that keep float32 where bf16 would lose it: in logits and in summed gradients."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from tapetum.kernels import use_triton
from tapetum.kernels.types import Projection


def matmul_float32(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a, b, out_dtype=torch.float32)
    return linear(a, b.T).float()


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`, inside the product where the device can."""
    if total.dtype == a.dtype:
        total.addmm_(a, b)
    elif total.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total += a @ b


def gradient_buffer(weight: Tensor) -> Tensor | None:
    """A learner that has set `weight.grad` gets gradients summed straight into it, without a temporary."""
    return weight.grad if torch.is_grad_enabled() and weight.requires_grad and weight.is_leaf else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.buffer = weight.grad
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        add_product(ctx.buffer, grad.T, x)
        return grad @ weight, None, grad.sum(0, dtype=ctx.buffer.dtype) if ctx.needs_input_grad[2] else None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.ids = ids
        ctx.buffer = weight.grad
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.buffer.index_add_(0, ctx.ids, grad.to(ctx.buffer.dtype))
        return None, None


def is_skinny(x: Tensor) -> bool:
    """A decode step's shape, on the GPUs that the kernel's tiles were chosen for."""
    fits = len(x) <= 128 and x.shape[1] % 512 == 0 and x.dtype == torch.bfloat16 and not torch.is_grad_enabled()
    return fits and x.is_cuda and use_triton(x) and torch.cuda.get_device_capability(x.device)[0] == 9


def skinny_product(x: Tensor, projection: Projection, kind: Literal["whole", "gated", "parts"]) -> Tensor:
    """Where `is_skinny(x)`. "gated" takes the SwiGLU too. "parts" gives float32 [parts, rows, outputs], to be summed.

    With few rows and few outputs, only cutting the inner dimension gives every multiprocessor a large tile.
    """
    from tapetum.kernels.fused.skinny import product

    return product(x, projection, kind)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A `bias` with a row for each of `x`'s is written over."""
    by_row = bias is not None and bias.dim() == 2
    if x.is_cpu and len(x) <= 64 and (bias is None or by_row) and not torch.is_grad_enabled():
        out = (weight @ x.T).T.contiguous()  # MKL is about half again as fast this way round for a few rows
        return out if bias is None else out.add_(bias)
    if bias is not None and by_row:
        return bias.addmm_(x, weight.T)
    return F.linear(x, weight, bias) if gradient_buffer(weight) is None else _Linear.apply(x, weight, bias)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """With the tanh approximation, which is the one that cuBLAS fuses. The fused product has no backward pass."""
    needs_grad = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if x.is_cuda and x.dtype == torch.bfloat16 and use_triton(x) and not needs_grad:
        return torch._addmm_activation(bias, x, weight.T, use_gelu=True)
    return F.gelu(linear(x, weight, bias), approximate="tanh")


def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    return F.embedding(ids, weight) if gradient_buffer(weight) is None else _Embedding.apply(ids, weight)
