"""The tensors that hold the pages of keys and values, and a slot of delta-net state for each sequence."""

import numpy as np
import torch
from torch import Tensor

from tapetum.kernels.delta_rule import pending_shape
from tapetum.kernels.types import FP8, PAGE, KeysValues
from tapetum.memory.cache import kv_dtype
from tapetum.model.native.paged import PagedModel
from tapetum.types import Array


def places(pages: list[int], tokens: int) -> Array:
    """Where in the cache a sequence's first `tokens` lie."""
    return (np.array(pages, np.int64)[:, None] * PAGE + np.arange(PAGE)).ravel()[:tokens]


class Cache:
    """A tensor for each layer, with a page 0 and a slot 0 that the scheduler does not count."""

    def __init__(self, model: PagedModel, precision: str | None) -> None:
        spec, dtype = model.spec, model.dtype
        stored = kv_dtype(spec, dtype, precision)
        self.kv: list[KeysValues] = []
        self.windows: list[Tensor] = []
        self.states: list[Tensor] = []
        self.pending: list[Tensor] = []  # all zero between decode calls
        with model.device:
            for _, kv_heads, size in model.kv_shapes:
                data = torch.empty(2, kv_heads, PAGE, size, dtype=stored)
                scales = torch.empty(2, kv_heads, PAGE, 1, dtype=torch.float32) if stored == FP8 else None
                self.kv.append(KeysValues(data, scales))
            if delta := spec.delta:
                sizes = delta.value_heads, delta.key_size, delta.value_size
                for _ in spec.delta_layers:
                    self.windows.append(torch.zeros(1, delta.width - 1, delta.channels, dtype=dtype))
                    self.states.append(torch.zeros(1, *sizes))
                    self.pending.append(torch.zeros(1, *pending_shape(*sizes)))
        self.page_bytes = max(1, sum(part.nbytes for layer in self.kv for part in layer if part is not None))

    def resize(self, pages: int, slots: int) -> None:
        """What is in use stays, and has to fit. One layer at a time exists twice."""

        def resized(old: Tensor) -> Tensor:
            new = old.new_empty(*old.shape[:2], (pages + 1) * PAGE, old.shape[3])
            kept = min(old.shape[2], new.shape[2])
            new[:, :, :kept] = old[:, :, :kept]
            return new

        for layer, (data, scales) in enumerate(self.kv):
            self.kv[layer] = KeysValues(resized(data), None if scales is None else resized(scales))
        for tensors in (self.windows, self.states, self.pending):
            for layer, old in enumerate(tensors):
                tensors[layer] = old.new_zeros(slots + 1, *old.shape[1:])
                tensors[layer][: len(old)] = old[: slots + 1]
