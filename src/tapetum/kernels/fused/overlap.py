"""Programmatic dependent launch, on Hopper and later: a short kernel starts while the one before still runs."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tapetum.kernels import FEW_ROWS


@cache
def _supported(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9


def overlapped(x: Tensor, wanted: bool = True) -> dict[str, bool]:
    """Launch options for a kernel that calls `await_inputs`."""
    early = wanted and len(x) <= FEW_ROWS and _supported(x.device)
    return {"EARLY": early, "launch_pdl": early}


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Nothing that a recent kernel writes may be read, and nothing at all written, before this."""
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(start: tl.tensor, size: tl.tensor) -> None:
    """One thread asks for `size` bytes to be brought into L2. That reads nothing, so it may precede the wait."""
    tl.inline_asm_elementwise(
        "{ .reg .pred first; .reg .b32 thread; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0; "
        "@first cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        "=r,l,r", [start.to(tl.int64), size], tl.int32, False, 1,
    )  # fmt: skip
