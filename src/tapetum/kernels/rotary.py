"""The per-head norm and the rotary embedding that follows it."""

import torch
from torch import Tensor

from tapetum.kernels import fp8, use_triton
from tapetum.kernels.norm import eager_rms_norm
from tapetum.kernels.types import KeysValues, Scale


def eager_norm_rotate(x: Tensor, scale: Scale | None, cos: Tensor, sin: Tensor) -> Tensor:
    wide = x.float() if scale is None else eager_rms_norm(x.float(), scale)
    size = cos.shape[-1]
    turning = wide if size == x.shape[-1] else wide[..., :size]
    low, high = turning.chunk(2, -1)
    turned = (turning * cos[:, None]).addcmul_(torch.cat([-high, low], -1), sin[:, None])
    return (turned if turning is wide else torch.cat([turned, wide[..., size:]], -1)).to(x.dtype)


def norm_rotate(x: Tensor, scale: Scale | None, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is [tokens, heads, size]. `cos` and `sin` are float32 [tokens, rotated size], with equal halves."""
    if not use_triton(x):
        return eager_norm_rotate(x, scale, cos, sin)
    from tapetum.kernels.fused.rotary import NormRotate

    return NormRotate.apply(x, cos.contiguous(), sin.contiguous(), *(scale or (None, 0.0, 0.0)))


def rotate_packed(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rotated queries and keys, and the values, from [tokens, 3, heads, size]."""
    if not use_triton(qkv):
        q, k, v = qkv.unbind(1)
        return eager_norm_rotate(q, None, cos, sin), eager_norm_rotate(k, None, cos, sin), v
    from tapetum.kernels.fused.rotary import RotatePacked

    return RotatePacked.apply(qkv, cos.contiguous(), sin.contiguous())


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor, scales: tuple[Scale, Scale] | None, cos: Tensor, sin: Tensor,
    cache: KeysValues, slots: Tensor,
) -> Tensor:  # fmt: skip
    """Write the new keys and values to `cache`, and return the rotated queries."""
    if use_triton(q):
        from tapetum.kernels.fused import rotary

        return rotary.rotate_and_store(q, k, v, scales, cos, sin, cache, slots)
    q_scale, k_scale = scales or (None, None)
    store(cache, slots, eager_norm_rotate(k, k_scale, cos, sin), v)
    return eager_norm_rotate(q, q_scale, cos, sin)


def store(cache: KeysValues, slots: Tensor, k: Tensor, v: Tensor) -> None:
    for half, new in enumerate((k, v)):
        if cache.scales is None:
            cache.data[half].index_copy_(1, slots, new.transpose(0, 1))
        else:
            codes, scales = fp8.quantize(new)
            cache.data[half].view(torch.uint8).index_copy_(1, slots, codes.view(torch.uint8).transpose(0, 1))
            cache.scales[half].index_copy_(1, slots, scales.transpose(0, 1))


def load(cache: KeysValues, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """Keys and values as [2, slots, heads, size]."""
    if not use_triton(slots):
        return eager_load(cache, slots, dtype)
    from tapetum.kernels.fused import rotary

    return rotary.load(cache, slots, dtype)


def eager_load(cache: KeysValues, slots: Tensor, dtype: torch.dtype) -> Tensor:
    if cache.scales is None:
        return cache.data.index_select(2, slots).transpose(1, 2)
    codes = cache.data.view(torch.uint8).index_select(2, slots)
    return fp8.dequantize(codes, cache.scales.index_select(2, slots)).to(dtype).transpose(1, 2)
