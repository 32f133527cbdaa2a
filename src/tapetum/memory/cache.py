"""The sizes of what the sampler keeps for a sequence: pages of keys and values, and a slot of delta-net state."""

import math

import torch

from tapetum.kernels.delta_rule import pending_shape
from tapetum.kernels.types import FP8, PAGE
from tapetum.model.architecture.spec import Spec


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def kv_dtype(spec: Spec, dtype: torch.dtype, precision: str | None) -> torch.dtype:
    """Keys without a norm can have channels in the hundreds, whose rounding in FP8 would drown the others."""
    return FP8 if precision == "fp8" and spec.family.qk_norm else dtype


def page_bytes(spec: Spec, dtype: torch.dtype) -> int:
    """`dtype` is that of the keys and values."""
    per_head = spec.head_size * dtype.itemsize + (4 if dtype == FP8 else 0)
    return max(1, len(spec.attention_layers)) * 2 * spec.kv_heads * PAGE * per_head


def state_bytes(spec: Spec, dtype: torch.dtype) -> int:
    if (delta := spec.delta) is None:
        return 0
    state = 4 * delta.value_heads * delta.key_size * delta.value_size
    return len(spec.delta_layers) * (state + (delta.width - 1) * delta.channels * dtype.itemsize)


def slot_bytes(spec: Spec, dtype: torch.dtype) -> int:
    """A sequence's states, with the writes that wait beside them."""
    if (delta := spec.delta) is None:
        return 0
    pending = 4 * math.prod(pending_shape(delta.value_heads, delta.key_size, delta.value_size))
    return state_bytes(spec, dtype) + len(spec.delta_layers) * pending


def longest_sequence(spec: Spec, dtype: torch.dtype, cache_bytes: int) -> int:
    """The tokens of a prompt with its reply that a cache can always hold. Slots take up to half of it."""
    for_pages = cache_bytes // 2 if slot_bytes(spec, dtype) else cache_bytes
    return (for_pages // page_bytes(spec, dtype) - 2) * PAGE
