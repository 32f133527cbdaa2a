"""On a small card, a frozen tower and embedding stay on the host, and leave room for the cache and activations."""

from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from tapetum.model.base import TrainableModel


def tower_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its lists of layers, which hold nearly all of its weights."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else tower_blocks(child)


def offloaded_bytes(model: TrainableModel) -> int:
    tower, embedding = model.offloadable_tower, model.offloadable_embedding
    weights = [] if tower is None else [weight for block in tower_blocks(tower) for weight in block.parameters()]
    return sum(weight.nbytes for weight in weights) + (0 if embedding is None else embedding.nbytes)


def offload(model: TrainableModel) -> None:
    """A tower's block is on the device only while it runs, so a late image finds room beside a full cache."""
    if (tower := model.offloadable_tower) is not None:
        for block in tower_blocks(tower):
            _offload(block, model.device)
    if (embedding := model.offloadable_embedding) is not None:
        embedding.data = _in_host_memory(embedding.data)


def _in_host_memory(values: Tensor) -> Tensor:
    """A copy that kernels take for the GPU's own, in CUDA graphs too, and read over the bus."""
    pinned = torch.empty_like(values, device="cpu", pin_memory=True).copy_(values)
    interface = {"shape": (pinned.nbytes,), "typestr": "|u1", "data": (pinned.data_ptr(), False), "version": 2}
    owner = SimpleNamespace(__cuda_array_interface__=interface, pinned=pinned)  # the result keeps it alive
    return torch.as_tensor(owner, device=values.device).view(values.dtype).view(values.shape)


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
