"""The mixture of experts: tokens are sorted by expert and go through two grouped matrix products."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tapetum.kernels.experts import Groups, choose_experts, group_by_expert, grouped_linear
from tapetum.kernels.matmul import matmul_float32
from tapetum.kernels.swiglu import swiglu
from tapetum.model.architecture.spec import Spec
from tapetum.model.native.layers import Mlp, parameter


class _Shuffle(torch.autograd.Function):
    """Copy each token to its experts, or sum it back from them. Each is the other's backward, so both only gather."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor, summing: bool) -> Tensor:
        ctx.reverse = sources, places, not summing
        if summing:
            return x.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Shuffle.apply(grad, *ctx.reverse), None, None, None


class _RouterLogits(torch.autograd.Function):
    """In float32: rounded to bf16, many experts would tie."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul_float32(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = grad.to(x.dtype)
        return grad @ weight, grad.T @ x if ctx.needs_input_grad[1] else None


def route(x: Tensor, router: Tensor, active: int, replay: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    return choose_experts(_RouterLogits.apply(x, router), active, replay, x.dtype)


def run_padded(
    run: Callable[[Tensor, Tensor, Tensor], Tensor], rows: Tensor, weights: Tensor, counts: Tensor
) -> Tensor:
    """With a last row of zeros, so that the kernels have work on a rank where no token arrives."""
    ends = counts.cumsum(0, dtype=torch.int32)
    ends[-1] += 1
    return run(F.pad(rows, (0, 0, 0, 1)), F.pad(weights, (0, 1)), ends)


class Experts(nn.Module):
    def __init__(self, spec: Spec, dtype: torch.dtype) -> None:
        super().__init__()
        assert spec.experts is not None
        self.shape = shape = spec.experts
        self.router = parameter(shape.count, spec.hidden, dtype=dtype)
        self.gate_up = parameter(shape.count, 2 * shape.width, spec.hidden, dtype=dtype)
        self.down = parameter(shape.count, spec.hidden, shape.width, dtype=dtype)
        self.shared = Mlp(spec.hidden, shape.shared_width, dtype) if shape.shared_width else None
        self.shared_gate = parameter(1, spec.hidden, dtype=dtype) if shape.shared_width else None
        self.packed = nn.ModuleDict()  # in place of `gate_up` and `down`
        self.exchange: Callable[..., Tensor] | None = None  # takes rows to their experts, where other ranks hold those

    def forward(self, x: Tensor, replay: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output, and the experts that the router prefers."""
        weights, chosen, preferred = route(x, self.router, self.shape.active, replay)
        groups = group_by_expert(chosen, self.shape.count)
        if self.exchange is None:
            out = self._run(x[:, None].expand(-1, self.shape.active, -1), weights, groups).sum(1)
        else:
            shuffle = groups.order // self.shape.active, groups.order.argsort().view_as(chosen)
            routed = _Shuffle.apply(x, *shuffle, False), weights.flatten().index_select(0, groups.order), groups.ends
            out = _Shuffle.apply(self.exchange(self.run_experts, *routed), *shuffle, True)
        if self.shared is not None and self.shared_gate is not None:
            out = out.addcmul(self.shared(x), (x @ self.shared_gate.T).sigmoid())
        return out, preferred

    def run_experts(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """For rows that are sorted by expert."""
        return self._run(rows[:, None], weights, Groups(torch.arange(len(rows), device=rows.device), ends)).squeeze(1)

    def _run(self, x: Tensor, weights: Tensor, groups: Groups) -> Tensor:
        def project(x: Tensor, name: str) -> Tensor:
            product = partial(grouped_linear, groups=groups)
            return self.packed[name](x, product) if self.packed else product(x, getattr(self, name))

        hidden = swiglu(project(x, "gate_up").flatten(0, 1), factors=weights.flatten())
        return project(hidden.unflatten(0, x.shape[:2]), "down")
