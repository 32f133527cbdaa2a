"""AdamW on float32 master weights. A bf16 weight's master is the weight and the 16 bits that its rounding left out."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from tapetum.kernels import use_triton
from tapetum.kernels.types import Step


def join(weight: Tensor, remainder: Tensor | None) -> Tensor:
    if remainder is None:
        return weight
    return weight.view(torch.int16).int().bitwise_left_shift_(16).add_(remainder).view(torch.float32)


def split(master: Tensor, weight: Tensor, remainder: Tensor | None) -> None:
    """Round `master` to the nearest bf16 in `weight`; the signed `remainder` restores it exactly."""
    if remainder is not None:
        bits = master.view(torch.int32)
        high = (bits + 0x8000).bitwise_right_shift_(16)
        weight.view(torch.int16).copy_(high)
        remainder.copy_(high.bitwise_left_shift_(16).neg_().add_(bits))


def eager_adamw_step(
    weight: Tensor, remainder: Tensor | None, grad: Tensor, mean: Tensor, square: Tensor, step: Step
) -> None:
    master = join(weight, remainder)
    done = grad.new_full((), step.number - 1)
    adamw(
        [master], [grad.mul_(step.grad_scale)], [mean], [square], [], [done], fused=True, amsgrad=False, maximize=False,
        beta1=step.betas[0], beta2=step.betas[1], lr=step.lr, weight_decay=step.weight_decay, eps=step.eps,
    )  # fmt: skip
    split(master, weight, remainder)
    grad.zero_()


def adamw_step(
    weight: Tensor, remainder: Tensor | None, grad: Tensor, mean: Tensor, square: Tensor, step: Step
) -> None:
    """Scale the gradient, update the moments and the master weight, and clear the gradient."""
    if remainder is None or not use_triton(weight):
        return eager_adamw_step(weight, remainder, grad, mean, square, step)
    from tapetum.kernels.fused import adamw as fused

    return fused.adamw_step(weight, remainder, grad, mean, square, step)
