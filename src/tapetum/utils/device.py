"""Choosing a device, and moving small arrays to it."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from tapetum.errors import UserError
from tapetum.types import Array

GIB = 2**30
CAPTURE_LOCK = threading.Lock()  # held while a CUDA graph is captured
_LAUNCHING = threading.Lock()
_ALIGNMENT = 256  # bytes, as in the GPU's own allocations
ASSUMED_GPU = 80 * 10**9  # for estimates, where this machine has none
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


def beside_gpu() -> Callable[[], None]:
    """The same for threads that prepare images side by side. Each would otherwise start a worker on every core."""
    select_gpu = same_gpu()
    usual = torch.get_num_threads()

    def start() -> None:
        select_gpu()
        if torch.cuda.is_initialized():
            torch.get_num_threads()  # a thread's first call would undo the next line
            torch.set_num_threads(1)
            # That also set the default for later threads, which only another thread can restore.
            threading.Thread(target=torch.set_num_threads, args=[usual]).start()

    return start


@contextmanager
def launching(device: torch.device) -> Iterator[None]:
    """Around a run of kernel launches. Each gives up the interpreter, and busy threads are slow to return it."""
    with _LAUNCHING if device.type == "cuda" else nullcontext():
        yield


def let_launches_pass() -> None:
    """For threads whose work can as well be done once the GPU has something to do."""
    with _LAUNCHING:
        return


def default_dtype(device: torch.device) -> str:
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability()[0] >= 8
    return "bfloat16" if has_bfloat16 else "float32"


def capacity(device: torch.device) -> int:
    """A GPU's memory in bytes."""
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else ASSUMED_GPU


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
    """Copy to the host without waiting. The values are there once a later `milestone` is."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


def milestone(device: torch.device) -> Callable[[], None]:
    """Gives a function that waits for the work queued so far, and not for any that follows."""
    return torch.cuda.current_stream(device).record_event().synchronize if device.type == "cuda" else lambda: None
