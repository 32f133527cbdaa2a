"""A float32 master weight, held as its bf16 rounding and the 16 bits that the rounding left out."""

import torch
from torch import Tensor

from tapetum.kernels import use_triton


def plain_join(weight: Tensor, remainder: Tensor) -> Tensor:
    return ((weight.view(torch.int16).int() << 16) + remainder).view(torch.float32)


def plain_split(master: Tensor, weight: Tensor, remainder: Tensor) -> None:
    bits = master.view(torch.int32)
    high = (bits + 0x8000) >> 16
    weight.view(torch.int16).copy_(high)
    remainder.copy_(bits - (high << 16))


def join(weight: Tensor, remainder: Tensor) -> Tensor:
    if not use_triton(weight):
        return plain_join(weight, remainder)
    from tapetum.kernels.fused.master import convert

    master = torch.empty_like(weight, dtype=torch.float32)
    convert(master, weight, remainder, joining=True)
    return master


def split(master: Tensor, weight: Tensor, remainder: Tensor) -> None:
    """Round `master` to the nearest bf16 in `weight`; the signed `remainder` restores it exactly."""
    if not use_triton(weight):
        return plain_split(master, weight, remainder)
    from tapetum.kernels.fused.master import convert

    return convert(master, weight, remainder, joining=False)
