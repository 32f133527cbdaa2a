"""Choosing experts and sorting by them. PyTorch takes some fifteen kernels, and a decode step waits for each."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.fused.overlap import await_inputs, overlapped

_TOKENS = 4  # of a program that chooses


@triton.jit(do_not_specialize=["tokens"])
def _choose(
    logits: tl.tensor, replay: tl.tensor, weights: tl.tensor, chosen: tl.tensor, preferred: tl.tensor, tokens: int,
    COUNT: tl.constexpr, ACTIVE: tl.constexpr, EXPERTS: tl.constexpr, CHOICES: tl.constexpr, TOKENS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(EARLY)
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    expert = tl.arange(0, EXPERTS)[None, :]
    choice = tl.arange(0, CHOICES)[None, :]
    left = tl.load(logits + token * COUNT + expert, (token < tokens) & (expert < COUNT), float("-inf"))
    best = tl.zeros((TOKENS, CHOICES), tl.int32)
    for place in tl.static_range(ACTIVE):
        # Where the logits are NaN, none is the largest, and that gives the last expert.
        top = tl.min(tl.where(left == tl.max(left, 1, keep_dims=True), expert, COUNT - 1), 1, keep_dims=True)
        best = tl.where(choice == place, top, best)
        left = tl.where(expert == top, float("-inf"), left)
    at = token * ACTIVE + choice
    live = (token < tokens) & (choice < ACTIVE)
    tl.store(preferred + at, best, live)
    if replay is not None:
        earlier = tl.load(replay + at, live, -1).to(tl.int32)
        best = tl.where(earlier < 0, best, earlier)
    tl.store(chosen + at, best, live)
    scores = tl.load(logits + token * COUNT + best, live, -1e30)
    shares = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    tl.store(weights + at, shares / tl.sum(shares, 1, keep_dims=True), live)


class Choose(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, active: int, replay: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens, count = logits.shape
        weights = logits.new_empty((tokens, active), dtype=dtype)
        chosen = torch.empty_like(weights, dtype=torch.int64)
        preferred = torch.empty_like(weights, dtype=torch.int16)
        _choose[(triton.cdiv(tokens, _TOKENS),)](
            logits.contiguous(), None if replay is None else replay.contiguous(), weights, chosen, preferred, tokens,
            count, active, triton.next_power_of_2(count), triton.next_power_of_2(active), _TOKENS, **overlapped(logits),
        )  # fmt: skip
        ctx.save_for_backward(logits, chosen)
        return weights, chosen, preferred

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor, None, None, None]:
        logits, chosen = ctx.saved_tensors
        weights = logits.gather(1, chosen).softmax(-1)
        weighted = weights * grad
        slopes = weighted - weights * weighted.sum(-1, keepdim=True)
        return torch.zeros_like(logits).scatter_add_(1, chosen, slopes), None, None, None


@triton.jit(do_not_specialize=["size"])
def _group(
    chosen: tl.tensor, order: tl.tensor, ends: tl.tensor, size: int, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    """Each expert's program reads all the choices, and places its own."""
    await_inputs(EARLY)
    expert = tl.program_id(0)
    at = tl.arange(0, BLOCK)
    experts = tl.load(chosen + at, at < size, tl.num_programs(0)).to(tl.int32)
    own = experts == expert
    end = tl.sum((experts < expert).to(tl.int32)) + tl.cumsum(own.to(tl.int32))
    tl.store(order + end - 1, at, own)
    tl.store(ends + expert, tl.max(end))


def group_by_expert(chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
    size = chosen.numel()
    order, ends = chosen.new_empty(size), chosen.new_empty(count, dtype=torch.int32)
    block = max(1024, triton.next_power_of_2(size))
    _group[(count,)](chosen.contiguous(), order, ends, size, block, num_warps=8, **overlapped(chosen))
    return order, ends
