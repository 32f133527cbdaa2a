"""What would make a GPU fail later, or go unused."""

import glob
import logging
import os

import torch

from tapetum import kernels
from tapetum.config.schema import Config
from tapetum.errors import UserError, brief
from tapetum.utils.device import default_dtype

log = logging.getLogger("tapetum")


def vet_device(config: Config, device: torch.device) -> None:
    if device.type == "cuda":
        _vet_gpu(config, device)
    elif config.device == "auto" and glob.glob("/dev/nvidia[0-9]*") and "CUDA_VISIBLE_DEVICES" not in os.environ:
        needs = f"a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "a build for CUDA"
        log.warning(
            "Running on the CPU. This machine has an NVIDIA GPU, but torch %s needs %s.", torch.__version__, needs
        )


def require_fp8(device: torch.device) -> None:
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 9):
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
        raise UserError(f"rollout.precision=fp8 needs an NVIDIA Ada, Hopper or Blackwell GPU, not this {name}")


def _vet_gpu(config: Config, device: torch.device) -> None:
    if config.model.dtype == "bfloat16" and default_dtype(device) != "bfloat16":
        raise UserError(f"model.dtype: the {torch.cuda.get_device_name(device)} has no bfloat16. Use float32.")
    if kernels.HAS_TRITON:
        import triton

        try:
            triton.runtime.driver.active.get_current_target()  # which builds its link to the driver
        except Exception as error:
            needs = "It needs a C compiler and Python's headers, such as gcc and python3-dev."
            raise UserError(f"device: Triton cannot start. {needs} {brief(str(error), 300)}") from error
