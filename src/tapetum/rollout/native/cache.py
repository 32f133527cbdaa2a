"""Sampling memory: pages of keys and values, and a slot of delta-net state for each running completion."""

import torch

from tapetum.kernels.paged import PAGE
from tapetum.model.spec import Spec


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def page_bytes(spec: Spec, dtype: torch.dtype) -> int:
    return max(1, len(spec.attention_layers)) * 2 * spec.kv_heads * PAGE * spec.head_size * dtype.itemsize


def slot_bytes(spec: Spec, dtype: torch.dtype) -> int:
    if (delta := spec.delta) is None:
        return 0
    state = 4 * delta.value_heads * delta.key_size * delta.value_size
    return len(spec.delta_layers) * (state + (delta.width - 1) * delta.channels * dtype.itemsize)


class Cache:
    """Page 0 and slot 0 are never handed out: rows that only pad a batch write there."""

    def __init__(self, spec: Spec, pages: int, slots: int, dtype: torch.dtype, device: torch.device) -> None:
        self.pages, self.slots = pages, slots
        shape = (len(spec.attention_layers), 2, spec.kv_heads, (pages + 1) * PAGE, spec.head_size)
        self.kv = torch.empty(shape, dtype=dtype, device=device).unbind()
        if delta := spec.delta:
            each = (len(spec.delta_layers), slots + 1)
            self.windows = torch.zeros((*each, delta.width - 1, delta.channels), dtype=dtype, device=device).unbind()
            self.states = torch.zeros(
                (*each, delta.value_heads, delta.key_size, delta.value_size), device=device
            ).unbind()
        self.clear()

    def clear(self) -> None:
        self.free_pages = list(range(self.pages, 0, -1))
        self.free_slots = list(range(self.slots, 0, -1))

    def grow(self, pages: list[int], tokens: int) -> None:
        """Extend a sequence's pages until they hold `tokens`."""
        while len(pages) * PAGE < tokens:
            pages.append(self.free_pages.pop())

    def release(self, pages: list[int]) -> None:
        self.free_pages += pages
        pages.clear()
