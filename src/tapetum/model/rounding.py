"""Round a weight with an adapter merged in to bf16, without losing the adapter.

A bf16 weight has 8 significant bits, and a LoRA change is often far under half of the last one, so rounding to nearest
gives back the base. Rounding up with a probability equal to the remainder keeps the change on average.
"""

import zlib

import torch
from torch import Tensor


def round_unbiased(values: Tensor, dtype: torch.dtype, name: str, first_row: int = 0) -> Tensor:
    """`values` are float32 rows of the tensor `name`, from `first_row` on.

    Each element's random number comes from that name and its index. So every device and layout writes the same bits,
    and as an adapter grows, a weight moves one way.
    """
    if dtype != torch.bfloat16:
        return values.to(dtype)
    noise = torch.arange(values.numel(), dtype=torch.int32, device=values.device)
    noise += (zlib.crc32(name.encode()) + first_row * values[:1].numel()) % 2**32 - 2**31
    # MurmurHash3's finalizer. The masks make the shifts logical, and the products wrap around.
    for shift, factor in ((16, -0x7A143595), (13, -0x3D4D51CB)):
        noise ^= (noise >> shift) & (2 ** (32 - shift) - 1)
        noise *= factor
    noise = (noise >> 16) & 0xFFFF
    bits = noise.view(values.shape).add_(values.view(torch.int32))
    return (bits >> 16).to(torch.int16).view(torch.bfloat16)
