"""On a small card, a frozen tower waits on the host, so that the cache and the activations can have its memory."""

from collections.abc import Iterator

import torch
from torch import nn


def tower_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its lists of layers, which hold nearly all of its weights."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else tower_blocks(child)


def offloaded_bytes(tower: nn.Module) -> int:
    return sum(weight.nbytes for block in tower_blocks(tower) for weight in block.parameters())


def offload_tower(tower: nn.Module, device: torch.device) -> None:
    """Each block is on `device` only while it runs, so an image that comes late finds room beside a full cache."""
    for block in tower_blocks(tower):
        _offload(block, device)


def _offload(block: nn.Module, device: torch.device) -> None:
    on_host = {weight: weight.data.cpu().pin_memory() for weight in block.parameters()}

    def arrive(*_: object) -> None:
        for weight, values in on_host.items():
            weight.data = values.to(device, non_blocking=True)

    def leave(*_: object) -> None:
        for weight, values in on_host.items():
            weight.data = values

    block.register_forward_pre_hook(arrive)
    block.register_forward_hook(leave, always_call=True)
    leave()
