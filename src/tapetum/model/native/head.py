"""The output head. It scores a bounded number of tokens at a time, so full float32 logits never exist."""

from typing import Any

import torch
from torch import Tensor, nn

from tapetum.kernels.matmul import add_product, matmul_float32
from tapetum.kernels.softmax import entropy_slope, score
from tapetum.model.architecture.spec import Spec
from tapetum.model.native.layers import Norm, parameter

CHUNK_LOGITS = {"cuda": 2**27, "other": 2**23}
CHUNKS_PER_BLOCK = 8


def _score(
    x: Tensor, weight: Tensor, targets: Tensor, banned: Tensor, temperature: float, slopes: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A chunk of float32 logits at a time. Fills `slopes` for as many of the first tokens as it has rows."""
    size = _chunk(x, weight)
    results = []
    for start in range(0, len(x), size):
        rows = slice(start, start + size)
        slope = slopes[rows] if slopes is not None and start < len(slopes) else None
        results.append(score(matmul_float32(x[rows], weight.T), banned, targets[rows], temperature, slope))
    logprobs, entropy = map(torch.cat, zip(*results, strict=True))
    return logprobs, entropy


def _score_frozen(
    x: Tensor, weight: Tensor, targets: Tensor, banned: Tensor, temperature: float, slopes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Also gives each token's slope by `x`, which is far narrower than that by its logits."""
    results = []
    for own, own_targets in zip(x.split(len(slopes)), targets.split(len(slopes)), strict=True):
        slope = slopes[: len(own)]
        results.append((*_score(own, weight, own_targets, banned, temperature, slope), slope @ weight))
    logprobs, entropy, narrow = map(torch.cat, zip(*results, strict=True))
    return logprobs, entropy, narrow


def chunk_tokens(vocab: int, on_gpu: bool) -> int:
    return 1 << max(1, CHUNK_LOGITS["cuda" if on_gpu else "other"] // vocab).bit_length() - 1


def _chunk(x: Tensor, weight: Tensor) -> int:
    return chunk_tokens(len(weight), x.is_cuda)


class _Logprobs(torch.autograd.Function):
    """The first `block` tokens take their gradient in the forward pass. Later blocks are computed again.

    Where the head is frozen, all tokens take it then.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, banned: Tensor, temperature: float, block: int
    ) -> tuple[Tensor, Tensor]:
        slopes = x.new_empty((min(len(x), block), len(weight))) if block else None
        if slopes is None or ctx.needs_input_grad[1]:
            logprobs, entropy = _score(x, weight, targets, banned, temperature, slopes)
        else:
            logprobs, entropy, slopes = _score_frozen(x, weight, targets, banned, temperature, slopes)
        ctx.save_for_backward(x, weight, targets, banned, slopes)
        ctx.temperature = temperature
        ctx.buffer = weight.grad if weight.is_leaf else None
        ctx.set_materialize_grads(False)  # the entropy's gradient costs a pass of its own, and is seldom wanted
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, targets, banned, slopes = ctx.saved_tensors
        # A token's factor goes on the narrow tensors, so the wide one is only ever read by the products.
        factor = (x.new_zeros(len(x)) if grad is None else grad / ctx.temperature)[:, None]
        trained = ctx.needs_input_grad[1]
        grad_x = torch.empty_like(x) if trained else (slopes * factor).to(x.dtype)
        fresh = torch.zeros_like(weight, dtype=torch.float32) if trained and ctx.buffer is None else None
        for start in range(0, len(x), len(slopes)) if trained else ():
            rows = slice(start, start + len(slopes))
            slope = slopes[: len(x) - start]
            if start:
                _score(x[rows], weight, targets[rows], banned, ctx.temperature, slope)
            grad_x[rows] = (slope @ weight) * factor[rows]
            add_product(ctx.buffer if fresh is None else fresh, slope.T, (x[rows] * factor[rows]).to(x.dtype))
        for start in range(0, len(x), _chunk(x, weight)) if entropy_grad is not None else ():
            assert entropy_grad is not None
            rows = slice(start, start + _chunk(x, weight))
            slope = entropy_slope(matmul_float32(x[rows], weight.T), banned, ctx.temperature)
            slope = slope.mul_(entropy_grad[rows, None]).to(x.dtype)
            grad_x[rows] += slope @ weight
            if trained:
                add_product(ctx.buffer if fresh is None else fresh, slope.T, x[rows])
        return grad_x, fresh, None, None, None, None


def logprobs_of(
    x: Tensor, weight: Tensor, targets: Tensor, banned: Tensor, temperature: float, keeps_logits: bool
) -> tuple[Tensor, Tensor]:
    block = len(x) if keeps_logits and weight.requires_grad else CHUNKS_PER_BLOCK * _chunk(x, weight)
    return _Logprobs.apply(x, weight, targets, banned, temperature, block * torch.is_grad_enabled())


class Head(nn.Module):
    banned: Tensor

    def __init__(self, spec: Spec, tied: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.norm = Norm(spec.hidden, spec.eps, spec.family.zero_centred, dtype)
        self.weight = parameter(spec.vocab, spec.hidden, dtype=dtype) if tied is None else tied
        self.register_buffer("banned", torch.zeros(spec.vocab, dtype=torch.bool), persistent=False)

    def forward(
        self, hidden: Tensor, targets: Tensor, temperature: float, keeps_logits: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The log-probability of each target, and the entropy there."""
        normed, _ = self.norm(hidden)
        return logprobs_of(normed, self.weight, targets, self.banned, temperature, keeps_logits)

    def logits(self, hidden: Tensor) -> Tensor:
        normed, _ = self.norm(hidden)
        return matmul_float32(normed, self.weight.T)
