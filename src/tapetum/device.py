"""Choosing a device, and moving small arrays to it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from tapetum.errors import UserError
from tapetum.types import Array

GIB = 2**30
_SPARE_OFF_CUDA = 4 * GIB  # fixed, so that a run is batched the same way whatever else the machine does


def pick_device(name: str = "auto", key: str = "device") -> torch.device:
    present = {"cuda": torch.cuda.device_count(), "mps": torch.backends.mps.is_available(), "cpu": 1}
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if present["mps"] else "cpu"
    device = torch.device(name)
    if (device.index or 0) >= present[device.type]:
        raise UserError(f"{key}: this machine has no {name} device that PyTorch can use")
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else device


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Triton and CUDA graphs use a thread's current GPU, whichever holds their tensors."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def same_gpu() -> Callable[[], None]:
    """For a new thread to call first. It would otherwise pin memory through GPU 0, and leave a context there."""
    return partial(torch.cuda.set_device, torch.cuda.current_device()) if torch.cuda.is_initialized() else lambda: None


def pick_dtype(name: str | None, device: torch.device) -> torch.dtype:
    if name is None:
        name = "bfloat16" if device.type == "cuda" and torch.cuda.get_device_capability()[0] >= 8 else "float32"
    return {"bfloat16": torch.bfloat16, "float32": torch.float32}[name]


def spare_memory(device: torch.device) -> int:
    """Bytes left for caches and activations."""
    if device.type != "cuda":
        return _SPARE_OFF_CUDA
    free, total = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(free + cached - total // 20, GIB // 4)


def upload(values: Array | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work queued on it."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
