"""Tree attention as two FlashAttention calls, so that a prompt's keys are never copied for its branches.

One call is causal inside every prompt and branch. In the other, all the branches of a tree read its prompt.
Their results are merged by log-sum-exp. Given the merged output and log-sum-exp, each call's backward
kernel yields its exact share of the gradient. The public `varlen_attn` cannot do that, hence the ATen calls.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.forest import Forest, Spans


@triton.jit(do_not_specialize=["first", "tokens"])
def _merge(
    out: tl.tensor, lse: tl.tensor, other_out: tl.tensor, other_lse: tl.tensor, first: int, tokens: int,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Fold the other call into `out` from token `first` on, and leave the merged log-sum-exp in both."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    head = tl.program_id(1)
    present = token < tokens - first
    mine = lse + head * tokens + first + token
    theirs = other_lse + head * (tokens - first) + token
    a = tl.load(mine, present, 0.0)
    b = tl.load(theirs, present, 0.0)
    peak = tl.maximum(a, b)
    merged = peak + tl.log(tl.exp(a - peak) + tl.exp(b - peak))
    column = tl.arange(0, BLOCK)[None, :]
    at = (token[:, None] * HEADS + head) * SIZE + column
    live = present[:, None] & (column < SIZE)
    own = out + tl.cast(first, tl.int64) * HEADS * SIZE + at
    mixed = (
        tl.load(own, live) * tl.exp(a - merged)[:, None] + tl.load(other_out + at, live) * tl.exp(b - merged)[:, None]
    )
    tl.store(own, mixed, live)
    tl.debug_barrier()  # other threads of the block read the values that are overwritten next
    tl.store(mine, merged, present)
    tl.store(theirs, merged, present)


def _shape(queries: Spans, keys: Spans) -> tuple[Tensor, Tensor, int, int]:
    # A longest query of 1 would select a decoding variant that lays the log-sum-exp out differently.
    return queries.bounds, keys.bounds, max(2, *queries.lengths), max(2, *keys.lengths)


def cached_attention(q: Tensor, k: Tensor, v: Tensor, queries: Spans, keys: Spans) -> Tensor:
    """FlashAttention aligns its causal mask to the last query and key."""
    return torch.ops.aten._flash_attention_forward(q, k, v, *_shape(queries, keys), 0.0, True, False)[0]


class BlockAttention(torch.autograd.Function):
    """Not `varlen_attn`: on new GPUs it takes cuDNN, which plans anew for each size and pads spans to `longest`."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int) -> Tensor:
        ctx.shape = bounds, bounds, max(2, longest), max(2, longest)
        out, lse, *ctx.unused, _ = torch.ops.aten._flash_attention_forward(q, k, v, *ctx.shape, 0.0, False, False)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        flash = torch.ops.aten._flash_attention_backward
        return *flash(grad.contiguous(), *ctx.saved_tensors, *ctx.shape, 0.0, False, *ctx.unused), None, None


class TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, forest: Forest) -> Tensor:
        flash = torch.ops.aten._flash_attention_forward
        first = forest.prompt_tokens
        q = q.contiguous()
        out, lse, *unused, _ = flash(q, k, v, *_shape(forest.segments, forest.segments), 0.0, True, False)
        branch_lse = None
        if first < len(q):
            across = _shape(forest.branches_by_tree, forest.prompts)
            other, branch_lse, *_ = flash(q[first:], k[:first], v[:first], *across, 0.0, False, False)
            tokens, heads, size = q.shape
            _merge[(triton.cdiv(tokens - first, 16), heads)](
                out, lse, other, branch_lse, first, tokens, heads, size, 16, triton.next_power_of_2(size)
            )
        ctx.save_for_backward(q, k, v, out, lse, branch_lse)
        ctx.forest = forest
        ctx.unused = unused
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, out, lse, branch_lse = ctx.saved_tensors
        flash = torch.ops.aten._flash_attention_backward
        forest = ctx.forest
        grad = grad.contiguous()
        dq, dk, dv = flash(grad, q, k, v, out, lse, *_shape(forest.segments, forest.segments), 0.0, True, *ctx.unused)
        if branch_lse is not None:
            first = forest.prompt_tokens
            across = _shape(forest.branches_by_tree, forest.prompts)
            more = flash(
                grad[first:], q[first:], k[:first], v[:first], out[first:], branch_lse, *across, 0.0, False, *ctx.unused
            )
            for total, share in zip((dq[first:], dk[:first], dv[:first]), more, strict=True):
                total += share
        return dq, dk, dv, None
