"""Sampling memory: pages of keys and values, and a slot of delta-net state for each sequence."""

import math

import numpy as np
import torch
from torch import Tensor

from tapetum.kernels.delta_rule import pending_shape
from tapetum.kernels.types import FP8, PAGE, KeysValues
from tapetum.model.spec import Spec
from tapetum.types import Array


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


def places(pages: list[int], tokens: int) -> Array:
    """Where in the cache a sequence's first `tokens` lie."""
    return (np.array(pages, np.int64)[:, None] * PAGE + np.arange(PAGE)).ravel()[:tokens]


class Cache:
    """A tensor for each layer. Page 0 and slot 0 are never handed out: rows that only pad a batch write there."""

    def __init__(self, spec: Spec, dtype: torch.dtype, device: torch.device, precision: str | None) -> None:
        stored = kv_dtype(spec, dtype, precision)
        self.page_bytes = page_bytes(spec, stored)
        self.pages = 0
        self.slots = 0
        self.free_pages: list[int] = []
        self.free_slots: list[int] = []
        self.kv: list[KeysValues] = []
        self.windows: list[Tensor] = []
        self.states: list[Tensor] = []
        self.pending: list[Tensor] = []  # all zero between bursts
        with device:
            for _ in spec.attention_layers:
                data = torch.empty(2, spec.kv_heads, PAGE, spec.head_size, dtype=stored)
                scales = torch.empty(2, spec.kv_heads, PAGE, 1, dtype=torch.float32) if stored == FP8 else None
                self.kv.append(KeysValues(data, scales))
            if delta := spec.delta:
                sizes = delta.value_heads, delta.key_size, delta.value_size
                for _ in spec.delta_layers:
                    self.windows.append(torch.zeros(1, delta.width - 1, delta.channels, dtype=dtype))
                    self.states.append(torch.zeros(1, *sizes))
                    self.pending.append(torch.zeros(1, *pending_shape(*sizes)))

    def resize(self, pages: int, slots: int) -> None:
        """What is in use stays, and has to fit. One layer at a time exists twice."""
        kept = (min(pages, self.pages) + 1) * PAGE

        def resized(old: Tensor) -> Tensor:
            new = old.new_empty(*old.shape[:2], (pages + 1) * PAGE, old.shape[3])
            new[:, :, :kept] = old[:, :, :kept]
            return new

        for layer, (data, scales) in enumerate(self.kv):
            self.kv[layer] = KeysValues(resized(data), None if scales is None else resized(scales))
        for tensors in (self.windows, self.states, self.pending):
            for layer, old in enumerate(tensors):
                tensors[layer] = old.new_zeros(slots + 1, *old.shape[1:])
                tensors[layer][: len(old)] = old[: slots + 1]
        self.free_pages = [*range(pages, self.pages, -1), *(page for page in self.free_pages if page <= pages)]
        self.free_slots = [*range(slots, self.slots, -1), *(slot for slot in self.free_slots if slot <= slots)]
        self.pages = pages
        self.slots = slots

    def grow(self, pages: list[int], tokens: int) -> None:
        """Extend a sequence's pages until they hold `tokens`."""
        while len(pages) * PAGE < tokens:
            pages.append(self.free_pages.pop())

    def release(self, pages: list[int]) -> None:
        self.free_pages += pages
        pages.clear()
