"""The output head. It scores a bounded number of tokens at a time, so full logits never exist."""

from typing import Any

import torch
from torch import Tensor, nn

from tapetum.kernels.matmul import add_product, matmul_float32
from tapetum.kernels.softmax import score
from tapetum.model.layers import Norm, parameter
from tapetum.model.spec import Spec

CHUNK_LOGITS = {"cuda": 2**28, "other": 2**24}
KEPT_CHUNKS = 4  # these take their gradient in the forward pass; any more are computed again in the backward pass


def _chunks(x: Tensor, vocab: int) -> list[slice]:
    size = max(1, CHUNK_LOGITS["cuda" if x.is_cuda else "other"] // vocab)
    size = 1 << size.bit_length() - 1
    return [slice(start, start + size) for start in range(0, len(x), size)]


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, banned: Tensor, temperature: float, training: bool
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy = x.new_empty((2, len(x)), dtype=torch.float32).unbind()
        ctx.slopes, ctx.temperature = [], temperature
        for number, rows in enumerate(_chunks(x, len(weight))):
            kept = x.dtype if training and number < KEPT_CHUNKS else None
            logprobs[rows], entropy[rows], slope = score(
                matmul_float32(x[rows], weight.T), banned, targets[rows], temperature, kept
            )
            ctx.slopes.append(slope)
        ctx.save_for_backward(x, weight, targets, banned)
        ctx.buffer = weight.grad if weight.is_leaf else None
        logprobs, entropy = logprobs.clone(), entropy.clone()
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, targets, banned = ctx.saved_tensors
        # A token's factor goes on the narrow tensors, so the wide one is only ever read by the products.
        factor, grad_x = (grad / ctx.temperature)[:, None], torch.empty_like(x)
        fresh = (
            torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] and ctx.buffer is None else None
        )
        for rows in _chunks(x, len(weight)):
            slope = ctx.slopes.pop(0)
            if slope is None:
                *_unused, slope = score(
                    matmul_float32(x[rows], weight.T), banned, targets[rows], ctx.temperature, x.dtype
                )
            grad_x[rows] = (slope @ weight) * factor[rows]
            if ctx.needs_input_grad[1]:
                add_product(ctx.buffer if fresh is None else fresh, slope.T, (x[rows] * factor[rows]).to(x.dtype))
        return grad_x, fresh, None, None, None, None


class Head(nn.Module):
    banned: Tensor

    def __init__(self, spec: Spec, tied: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.norm = Norm(spec.hidden, spec.eps, spec.family.zero_centred, dtype)
        self.weight = parameter(spec.vocab, spec.hidden, dtype=dtype) if tied is None else tied
        self.register_buffer("banned", torch.zeros(spec.vocab, dtype=torch.bool), persistent=False)

    def forward(self, hidden: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """The log-probability of each target, and the entropy there (which carries no gradient)."""
        normed, _ = self.norm(hidden)
        return _Logprobs.apply(normed, self.weight, targets, self.banned, temperature, torch.is_grad_enabled())

    def logits(self, hidden: Tensor) -> Tensor:
        normed, _ = self.norm(hidden)
        return matmul_float32(normed, self.weight.T)
