"""Operations with a plain PyTorch version here and a Triton version in `fused/`, chosen by device."""

import importlib.util
import os

from torch import Tensor

FEW_ROWS = 256  # up to here, a kernel waits on memory and on launches more than it computes
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # Triton's own switch: its kernels then run on CPU


def use_triton(tensor: Tensor) -> bool:
    return _HAS_TRITON and (tensor.is_cuda or _INTERPRETED)
