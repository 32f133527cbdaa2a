"""Encode each image once, and keep its features for as long as the tower's weights stand."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tapetum.model.vision.towers import Tower
from tapetum.types import Media

_TOKENS_PER_CALL = 16384
_LOCK = threading.Lock()  # a sampler in another thread shares the cache; an attribute could not be deep-copied


class FeatureCache:
    def __init__(self, tower: Tower, budget: int) -> None:
        self.tower = tower
        self.budget = budget
        self.trained = any(weight.requires_grad for weight in tower.parameters())
        self.lag = 0  # steps between an image's sampling and its update
        self.encoded_tokens = 0
        self._kept: OrderedDict[str, Tensor] = OrderedDict()  # least recently used first
        self._in_use: set[str] = set()
        self._step = 0
        self._last_step: dict[str, int] = {}  # that may need an entry
        self._bytes = 0

    def __call__(self, media: Sequence[Media], recompute: bool = False) -> Tensor:
        needs_grad = self.trained and torch.is_grad_enabled()
        with _LOCK:
            found = {} if needs_grad else {item.key: self._touch(item.key) for item in media if item.key in self._kept}
        missing = list({item.key: item for item in media if item.key not in found}.values())
        for batch in self._batches(missing):
            features = self.tower(batch, recompute and needs_grad)
            self.encoded_tokens += len(features)
            for item, part in zip(batch, features.split([item.tokens for item in batch]), strict=True):
                found[item.key] = part
                if not needs_grad:
                    with _LOCK:
                        self._keep(item.key, part)
        return torch.cat([found[item.key] for item in media])

    def encode_ahead(self, media: Sequence[Media]) -> None:
        """For the next step, if the tower is frozen."""
        if media and not self.trained:
            self(media)
            with _LOCK:
                self._last_step |= {item.key: self._step + 1 for item in media if item.key in self._kept}

    def weights_changed(self) -> None:
        if self.trained:
            with _LOCK:
                self._keep_only(set())

    def begin_step(self, step: int) -> None:
        """On a GPU, memory is worth more than the chance that a later epoch finds its images still here."""
        with _LOCK:
            self._step = max(self._step, step)  # a sampler that shares the cache may be behind the learner
            self._in_use.clear()
            if next(self.tower.parameters()).is_cuda:
                self._keep_only({key for key, last in self._last_step.items() if last >= step})

    def _keep_only(self, keys: set[str]) -> None:
        self._kept = OrderedDict((key, kept) for key, kept in self._kept.items() if key in keys)
        self._last_step = {key: self._last_step[key] for key in self._kept}
        self._in_use &= keys
        self._bytes = sum(kept.nbytes for kept in self._kept.values())

    def _batches(self, media: list[Media]) -> Iterator[list[Media]]:
        # A CPU gains nothing from batches, and alone an image gives the same bits whether or not it was cached.
        limit = 0 if next(self.tower.parameters()).is_cpu else _TOKENS_PER_CALL
        batch: list[Media] = []
        for item in media:
            if batch and sum(other.tokens for other in batch) + item.tokens > limit:
                yield batch
                batch = []
            batch.append(item)
        if batch:
            yield batch

    def _touch(self, key: str) -> Tensor:
        self._kept.move_to_end(key)
        self._in_use.add(key)
        return self._kept[key]

    def _keep(self, key: str, features: Tensor) -> None:
        """This step's entries are never evicted: a step larger than the cache would then find none of them."""
        if key in self._kept:  # the other thread was quicker
            return
        while self._bytes + features.nbytes > self.budget:
            if not self._kept or next(iter(self._kept)) in self._in_use:
                return
            oldest, kept = self._kept.popitem(last=False)
            del self._last_step[oldest]
            self._bytes -= kept.nbytes
        self._kept[key] = features.clone()
        self._last_step[key] = self._step + self.lag
        self._in_use.add(key)
        self._bytes += features.nbytes
