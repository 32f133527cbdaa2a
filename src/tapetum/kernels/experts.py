"""The steps of a mixture of experts: choose them, sort the tokens by them, and multiply each group by its weight."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tapetum.kernels import FEW_ROWS, use_triton
from tapetum.kernels.matmul import gradient_buffer


class Groups(NamedTuple):
    """The tokens' choices, laid end to end, and sorted by expert."""

    order: Tensor
    ends: Tensor  # of each expert's part of it


def eager_choose_experts(
    logits: Tensor, active: int, replay: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    preferred = logits.detach().topk(active).indices
    chosen = preferred if replay is None else torch.where(replay < 0, preferred, replay)
    return logits.gather(1, chosen).softmax(-1).to(dtype), chosen, preferred.short()


def choose_experts(
    logits: Tensor, active: int, replay: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's weights, its experts, and the router's own choice. `replay` overrides, except where it is -1."""
    if not use_triton(logits):
        return eager_choose_experts(logits, active, replay, dtype)
    from tapetum.kernels.fused.routing import Choose

    return Choose.apply(logits, active, replay, dtype)


def eager_group_by_expert(chosen: Tensor, count: int) -> Groups:
    experts, order = chosen.flatten().int().sort(stable=True)
    everyone = torch.arange(count, dtype=torch.int32, device=chosen.device)
    return Groups(order, torch.searchsorted(experts, everyone, right=True, out_int32=True))


def group_by_expert(chosen: Tensor, count: int) -> Groups:
    if not use_triton(chosen) or len(chosen) > FEW_ROWS:
        return eager_group_by_expert(chosen, count)
    from tapetum.kernels.fused import routing

    return Groups(*routing.group_by_expert(chosen, count))


def eager_grouped_linear(x: Tensor, weights: Tensor, groups: Groups) -> Tensor:
    sizes = torch.diff(groups.ends, prepend=groups.ends.new_zeros(1)).tolist()
    parts = x.flatten(0, 1).index_select(0, groups.order).split(sizes)
    out = torch.cat([F.linear(rows, weight) for rows, weight in zip(parts, weights.unbind(), strict=True)])
    return out.index_select(0, groups.order.argsort()).unflatten(0, x.shape[:2])


def grouped_linear(x: Tensor, weights: Tensor, groups: Groups) -> Tensor:
    """Each row of `x`, which is [tokens, choices, inputs], goes through its expert's [outputs, inputs].

    An `x` that is only expanded over the choices is not copied. Nor is the gradient of a sum over them.
    """
    if not use_triton(x):
        return eager_grouped_linear(x, weights, groups)
    from tapetum.kernels.fused.grouped import GroupedLinear

    return GroupedLinear.apply(x, weights, *groups, gradient_buffer(weights))
