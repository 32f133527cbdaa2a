import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


@triton.jit
def _convert(
    master: tl.tensor, weight: tl.tensor, remainder: tl.tensor, size: int, JOINING: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < size
    if JOINING:
        tl.store(master + at, (tl.load(weight + at, live).to(tl.int32) << 16) + tl.load(remainder + at, live), live)
    else:
        bits = tl.load(master + at, live)
        high = (bits + 0x8000) >> 16
        tl.store(weight + at, high, live)
        tl.store(remainder + at, bits - (high << 16), live)


def convert(master: Tensor, weight: Tensor, remainder: Tensor, joining: bool) -> None:
    size = master.numel()
    _convert[(triton.cdiv(size, _BLOCK),)](
        master.view(torch.int32), weight.view(torch.int16), remainder, size, joining, _BLOCK
    )
