"""What would make this machine's devices fail later, or go unused."""

import glob
import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tapetum import kernels
from tapetum.config.schema import Config
from tapetum.errors import UserError, brief
from tapetum.memory.plan import MemoryPlan
from tapetum.utils.device import GIB, Room, default_dtype

log = logging.getLogger("tapetum")


def vet_device(config: Config, device: torch.device) -> None:
    if device.type != "cuda":
        if config.device == "auto" and glob.glob("/dev/nvidia[0-9]*") and "CUDA_VISIBLE_DEVICES" not in os.environ:
            needs = f"a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "a build for CUDA"
            log.warning("Running on the CPU. This machine has an NVIDIA GPU, but torch needs %s.", needs)
        return
    if config.model.dtype == "bfloat16" and default_dtype(device) != "bfloat16":
        raise UserError(f"model.dtype: the {torch.cuda.get_device_name(device)} has no bfloat16. Use float32.")
    if kernels.HAS_TRITON:
        import triton

        try:
            triton.runtime.driver.active.get_current_target()  # which builds its link to the driver
        except Exception as error:
            needs = "It needs a C compiler and Python's headers, such as gcc and python3-dev."
            raise UserError(f"device: Triton cannot start. {needs} {brief(str(error), 300)}") from error


def require_fp8(device: torch.device) -> None:
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 9):
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
        raise UserError(f"rollout.precision=fp8 needs an NVIDIA Ada, Hopper or Blackwell GPU, not this {name}")


def require_ranks(config: Config, device: torch.device, memory: MemoryPlan, local_ranks: int) -> None:
    if device.type == "mps":
        raise UserError("device: several ranks need CUDA GPUs or CPUs")
    if config.parallel.backend == "megatron":
        if importlib.util.find_spec("megatron") is None:
            raise UserError("parallel.backend=megatron needs Python 3.12 or later, and the extra named megatron")
        try:
            torch.cuda.current_device()
        except (AssertionError, RuntimeError) as error:
            raise UserError(f"parallel.backend=megatron needs a CUDA GPU: {error}") from error
    if device.type != "cuda":
        return
    if local_ranks > (count := torch.cuda.device_count()):
        raise UserError(f"parallel.processes: {local_ranks} ranks need a GPU each, and there are {count}")
    room = Room.of(device)
    if not room.holds(total := sum(memory.resident.values())) and (replica := memory.resident.get("sampler's weights")):
        raise UserError(
            f"The native engine needs a whole copy of the model on every GPU: {replica / GIB:.0f} GiB, beside "
            f"{(total - replica) / GIB:.0f} for training, of {room.capacity / GIB:.0f}. Set rollout.engine=vllm."
        )


@contextmanager
def explained_memory_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        text = f"{error} {error.__cause__ or ''}"  # a pipeline stage wraps its errors
        if isinstance(error, RuntimeError) and not any(sign in text for sign in ("out of memory", "allocate memory")):
            raise
        raise UserError(
            "Out of memory. Lower optim.tokens_per_microbatch, rollout.cache_gib, rollout.max_batch or "
            "model.processor.max_pixels; or set optim.activation_checkpointing=true, optim.offload=true, "
            f"model.lora.rank=16 or optim.name=adafactor.\n{text[:300]}"
        ) from error
