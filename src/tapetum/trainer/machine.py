"""What would make a GPU fail later, or go unused."""

import glob
import logging
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from tapetum import kernels
from tapetum.config.schema import Config
from tapetum.errors import UserError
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


def _vet_gpu(config: Config, device: torch.device) -> None:
    if config.model.dtype == "bfloat16" and default_dtype(device) != "bfloat16":
        raise UserError(f"model.dtype: the {torch.cuda.get_device_name(device)} has no bfloat16. Use float32.")
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    headers = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists()
    if kernels.HAS_TRITON and not (compiler and headers):
        lacking = "Python's headers (python3-dev)" if compiler else "a C compiler (gcc or clang)"
        raise UserError(f"device: Triton builds its launchers with {lacking}, which this machine lacks")
