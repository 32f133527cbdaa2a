"""Activations between ranks, with their gradients: for tensor, context and expert parallelism."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from tapetum.kernels.types import DeltaInputs, Scale
from tapetum.model.native.experts import run_padded
from tapetum.model.native.mixers import AttentionBackend

# These have gradients. Their Python wrappers differ between releases, and give tensors that Triton cannot read.
_COLLECTIVES = torch.ops._c10d_functional_autograd
_wait = torch.ops._c10d_functional.wait_tensor
# torch 2.14 has new names for these two, and warns of the old ones.
_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class TokenSplit(NamedTuple):
    """How the ranks that run one micro-batch together divide its tokens. A group is None where it would hold one."""

    group: ProcessGroup | None = None
    context: ProcessGroup | None = None  # those of them that trade tokens for heads

    @property
    def degree(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()


class _Tokens(torch.autograd.Function):
    """Gather all ranks' tokens, or sum over the ranks and keep this one's. Each is the other's backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup, gathering: bool) -> Tensor:
        ctx.reverse = group, not gathering
        out = x.new_empty(len(x) * group.size() if gathering else len(x) // group.size(), x.shape[1])
        (_GATHER if gathering else _SCATTER)(out, x.contiguous(), group=group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Tokens.apply(grad, *ctx.reverse), None, None


def parallelize_tensor(block: nn.Module, group: ProcessGroup) -> None:
    """The block holds some heads or columns. It gets all its ranks' tokens, and each gets its own back, summed."""
    block.register_forward_pre_hook(lambda _, inputs: (_Tokens.apply(inputs[0], group, True), *inputs[1:]))
    block.register_forward_hook(
        lambda _, inputs, out: _Tokens.apply(out if out.dim() == 2 else out.sum(0), group, False)
    )


def _all_to_all(x: Tensor, sent: list[int] | None, received: list[int] | None, group: ProcessGroup) -> Tensor:
    even = [len(x) // group.size()] * group.size()
    return _wait(_COLLECTIVES.all_to_all_single(x.contiguous(), received or even, sent or even, group.group_name))


class _Sum(torch.autograd.Function):
    """Every rank goes on to compute the same loss from the sum, so the gradient needs no exchange."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.set_materialize_grads(False)
        dist.all_reduce(total := x.clone(), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def sum_over(x: Tensor, group: ProcessGroup | None) -> Tensor:
    return x if group is None else _Sum.apply(x, group)


class ContextParallelBackend:
    """Outside it a rank has some tokens and all heads; inside, all tokens and some heads. So trees stay whole."""

    def __init__(self, row: AttentionBackend, group: ProcessGroup) -> None:
        self.row = row
        self.group = group
        self.degree = group.size()

    def _to_heads(self, *parts: Tensor) -> list[Tensor]:
        """Each is [tokens, heads, ...]. Heads that are fewer than the ranks are repeated."""
        repeated = [x.repeat_interleave(self.degree // x.shape[1], 1) if x.shape[1] < self.degree else x for x in parts]
        shares = [x.unflatten(1, (self.degree, -1)).transpose(0, 1) for x in repeated]
        joined = _all_to_all(torch.cat([x.flatten(2) for x in shares], 2), None, None, self.group).flatten(0, 1)
        flat = joined.split([x[0, 0].numel() for x in shares], 1)
        return [part.unflatten(1, x.shape[2:]) for part, x in zip(flat, shares, strict=True)]

    def _to_tokens(self, x: Tensor) -> Tensor:
        return _all_to_all(x.unflatten(0, (self.degree, -1)), None, None, self.group).transpose(0, 1).flatten(1, 2)

    def _own(self, by_head: Tensor) -> Tensor:
        return by_head.chunk(self.degree)[self.group.rank()]

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, scales: tuple[Scale, Scale] | None) -> Tensor:
        q, k, v = self._to_heads(q, k, v)
        return self._to_tokens(self.row.attend(index, q, k, v, scales))

    def convolve(self, index: int, x: Tensor, weight: Tensor) -> Tensor:
        return self._to_tokens(self.row.convolve(index, self._to_heads(x)[0], self._own(weight)))

    def recur(self, index: int, inputs: DeltaInputs) -> Tensor:
        q, k, v, a, b = self._to_heads(*inputs[:5])
        own = DeltaInputs(q, k, v, a, b, self._own(inputs.log_rate), self._own(inputs.a_bias))
        return self._to_tokens(self.row.recur(index, own))


def row_counts(ends: Tensor, group: ProcessGroup) -> tuple[Tensor, list[int], list[int]]:
    """The rows that each rank sends to each of this rank's experts; and per rank, the rows sent and received."""
    sent = torch.diff(ends, prepend=ends.new_zeros(1)).view(group.size(), -1)
    dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
    return received, *torch.stack([sent.sum(1), received.sum(1)]).tolist()  # type: ignore[return-value]


def exchange_experts(
    group: ProcessGroup, run: Callable[[Tensor, Tensor, Tensor], Tensor], rows: Tensor, weights: Tensor, ends: Tensor
) -> Tensor:
    """`rows` are sorted by expert, and so by rank. They arrive sorted by sender, and are sorted again."""
    counts, sent, received = row_counts(ends, group)
    rows, weights = (_all_to_all(x, sent, received, group) for x in (rows, weights))
    experts = torch.arange(counts.shape[1], device=rows.device).repeat(len(counts))
    order = experts.repeat_interleave(counts.flatten(), output_size=len(rows)).argsort(stable=True)
    out = run_padded(run, rows.index_select(0, order), weights.index_select(0, order), counts.sum(0))
    return _all_to_all(out.index_select(0, order.argsort()), received, sent, group)
