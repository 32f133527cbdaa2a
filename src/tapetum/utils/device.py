"""Choosing a device, and moving small arrays to it."""

import asyncio
import math
import threading
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from tapetum.errors import UserError
from tapetum.types import Array

GIB = 2**30
CAPTURE_LOCK = threading.Lock()  # held while a CUDA graph is captured
_ALIGNMENT = 256  # bytes, as in the GPU's own allocations
ASSUMED_GPU = 80 * 10**9  # for estimates, where this machine has none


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


def default_dtype(device: torch.device) -> str:
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability()[0] >= 8
    return "bfloat16" if has_bfloat16 else "float32"


class Room(NamedTuple):
    """A device's memory in bytes. Off a GPU it is fixed, so that batches never depend on other programs."""

    on_gpu: bool
    capacity: int
    free: int  # of that, what this process may still take, less a margin

    @classmethod
    def of(cls, device: torch.device) -> "Room":
        if device.type != "cuda":
            return cls(False, 4 * GIB, 4 * GIB)
        free, total = torch.cuda.mem_get_info(device)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return cls(True, total, max(free + cached - total // 20, GIB // 4))

    @classmethod
    def of_gpu(cls, capacity: int) -> "Room":
        """An empty GPU that is not on this machine."""
        return cls(True, capacity, capacity * 19 // 20 - GIB // 2)

    def holds(self, size: int) -> bool:
        """An allocator cannot use the last twentieth."""
        return size <= self.capacity * 19 // 20


def upload(values: Array | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work queued on it."""
    tensor = torch.as_tensor(values)
    if device.type != "cuda":
        return tensor.to(device)
    if not isinstance(values, Tensor):  # torch's copy would wait for a thread on every core, however busy they are
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        tensor.numpy()[...] = values
    return tensor.pin_memory().to(device, non_blocking=True)


class Mirrored:
    """Tensors at fixed addresses, which one copy fills from arrays on the host. Each is given by shape and dtype."""

    def __init__(self, device: torch.device, **layouts: tuple[tuple[int, ...], torch.dtype]) -> None:
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layouts.values()]
        starts = [0, *accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]
        self._host = torch.empty(starts[-1], dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
        self._bytes = self._host.numpy()
        self._device = torch.zeros(starts[-1], dtype=torch.uint8, device=device)
        self.tensors: dict[str, Tensor] = {}
        self._arrays: dict[str, Array] = {}
        for (name, (shape, dtype)), start, size in zip(layouts.items(), starts, sizes, strict=False):
            self.tensors[name] = self._device[start : start + size].view(dtype).view(shape)
            self._arrays[name] = self._host[start : start + size].view(dtype).view(shape).numpy()

    def cleared(self) -> dict[str, Array]:
        """The host's arrays, all zero. The last upload must have been waited for."""
        self._bytes.fill(0)
        return self._arrays

    def upload(self) -> None:
        self._device.copy_(self._host, non_blocking=self._device.is_cuda)


def download(tensor: Tensor) -> Tensor:
    """Copy to the host without waiting. The values are there once a later `Event` has been reached."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


class Event:
    """Marks the work that has been queued on a device so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    async def reached(self) -> None:
        """Other coroutines run meanwhile. This is how the host's work overlaps the device's."""
        if self._event is None:
            await asyncio.sleep(0)
        elif not self._event.query():
            await asyncio.to_thread(self._event.synchronize)
