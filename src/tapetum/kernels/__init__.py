"""Operations with an eager PyTorch version here and a Triton version in `fused/`, chosen by device."""

import importlib.util
import os

import torch
from torch import Tensor

FEW_ROWS = 256  # up to here, a kernel waits on memory and on launches more than it computes
# The kernels use NVIDIA's instructions and launch options, so AMD's GPUs take the eager versions.
HAS_TRITON = importlib.util.find_spec("triton") is not None and not torch.version.hip
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # Triton's own switch: its kernels then run on CPU


def use_triton(tensor: Tensor) -> bool:
    return HAS_TRITON and (tensor.is_cuda or _INTERPRETED)
