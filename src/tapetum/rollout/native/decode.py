"""Multi-step decoding: the host lays out a batch, and the device then runs several tokens without being waited for."""

from collections import deque
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from tapetum.kernels import use_triton
from tapetum.kernels.delta_rule import SETTLE_EVERY
from tapetum.kernels.paged import tile_rows
from tapetum.model.native.paged import PagedModel
from tapetum.rollout.native.batch import Batch, Shape
from tapetum.rollout.native.cache import Cache
from tapetum.rollout.native.dedup import DistinctRows
from tapetum.rollout.native.drafts import Drafter
from tapetum.rollout.native.scheduler import MOST_STEPS
from tapetum.rollout.native.verify import DraftBatch, speculate
from tapetum.rollout.sequence import Sequence, by_group
from tapetum.utils.device import CAPTURE_LOCK, GIB, Event, download, upload

_CAPTURE_ROOM = 2 * GIB
_MOST_GRAPHS = 128  # each client of a server may bring its own temperature
_CPU_STEPS = 1  # nothing is gained by running ahead
_QUEUED_STEPS = 48  # on the device. A longer queue could block the host, which has other coroutines to run


def most_steps(device: torch.device) -> int:
    return MOST_STEPS if device.type == "cuda" else _CPU_STEPS


def _padded(rows: int) -> int:
    """Few sizes, so that few graphs are captured."""
    if rows <= 128:
        return max(16, 1 << (rows - 1).bit_length())
    return -(-rows // 64) * 64


def _next_smaller(padded: int) -> int:
    return _padded(padded // 2 if padded <= 128 else padded - 64)


@lru_cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, since cuBLAS keeps a workspace for every stream that it has met."""
    return torch.cuda.Stream(device)


class Decoder:
    """Keeps one batch, with its CUDA graph, for each padded size. A prompt or a sequence may have `span` pages.

    `compiled` has the shapes that this model has run in, over any cache.
    """

    def __init__(self, model: PagedModel, cache: Cache, span: int, stops: frozenset[int], compiled: set[Shape]) -> None:
        self.model = model
        self.cache = cache
        self.span = span
        self.stops = stops
        weight = torch.empty(0, dtype=model.dtype, device=model.device)
        self.most_steps = most_steps(model.device)
        self.graphed = weight.is_cuda and use_triton(weight) and model.graphable
        self._stop_flags = np.isin(np.arange(len(model.banned)), list(stops))
        self._is_stop = upload(self._stop_flags, model.device)
        self._compiled = compiled
        self._batches: dict[Shape, Batch] = {}
        self._pool: Any = torch.cuda.graph_pool_handle() if self.graphed else None

    async def run(self, sequences: list[Sequence], steps: int, version: int, drafter: Drafter | None) -> None:
        """`steps` tokens for sequences of one distribution. What one draws after its end is thrown away."""
        groups = by_group(sequences)
        sequences = [sequence for own in groups.values() for sequence in own]
        shape = self._shape(sequences)
        with torch.inference_mode():
            batch = self._batch(shape)
            batch.load(groups, steps)
        if self.most_steps == 1:
            batch.distinct = DistinctRows.among(sequences, batch, self.model.device)
        queued: deque[Event] = deque()
        for done in range(0, steps, SETTLE_EVERY):
            if len(queued) * SETTLE_EVERY == _QUEUED_STEPS:
                await queued.popleft().reached()
            batch.launch(min(SETTLE_EVERY, steps - done))
            queued.append(Event(self.model.device))
        with torch.inference_mode():
            drawn = download(batch.ids[:steps]), download(batch.logprobs[:steps])
            routes = download(batch.routes[:steps]).numpy() if self.model.spec.experts else None
            downloaded = Event(self.model.device)
            if self.graphed:  # the next graph is captured while the device is busy
                self._batch(shape._replace(rows=_next_smaller(shape.rows)))
        if drafter is not None:
            drafter.catch_up()
        await downloaded.reached()
        ids, logprobs = (values.numpy().T[: len(sequences)].tolist() for values in drawn)
        for row, sequence in enumerate(sequences):
            taken = sequence.append(ids[row], logprobs[row], version, self.stops)
            if routes is not None:
                sequence.routes.append(routes[:taken, row].copy())

    async def run_drafts(
        self, sequences: list[Sequence], steps: int, version: int, drafter: Drafter, width: int
    ) -> int:
        """Up to `steps` tokens, as far as their drafts are right. Gives the passes, counted for each sequence."""
        groups = by_group(sequences)
        sequences = [sequence for own in groups.values() for sequence in own]
        with torch.inference_mode():
            batch = self._batch(self._shape(sequences, width))
        assert isinstance(batch, DraftBatch)
        drafter.catch_up()
        drawn, passes = await speculate(batch, drafter, groups, steps, self._stop_flags)
        for sequence, (ids, logprobs, routes) in zip(sequences, drawn, strict=True):
            taken = sequence.append(ids.tolist(), logprobs.tolist(), version, self.stops)
            if self.model.spec.experts:
                sequence.routes.append(routes[:taken])
        return passes

    def _shape(self, sequences: list[Sequence], width: int = 1) -> Shape:
        rows = width * len(sequences)
        shared = max((layer.heads // layer.kv_heads for layer in self.model.kv_shapes), default=1)
        tile = tile_rows(width * max(sequence.group.size for sequence in sequences), shared)
        return Shape(_padded(rows) if self.graphed else rows, tile, sequences[0].group.distribution, width)

    def _batch(self, shape: Shape) -> Batch:
        if shape in self._batches:
            return self._batches[shape]
        if len(self._batches) >= _MOST_GRAPHS:
            del self._batches[next(iter(self._batches))]
        kind, steps = (Batch, self.most_steps) if shape.width == 1 else (DraftBatch, 1)
        batch = kind(self.model, self.cache, shape, self.span, steps, self._is_stop)
        if self.graphed:
            batch.graph = self._capture(batch)
            self._compiled.add(shape)
            self._batches[shape] = batch
        return batch

    def _capture(self, batch: Batch) -> torch.cuda.CUDAGraph:
        """Not `torch.cuda.graph`, which always empties the allocator's cache and so slows the next update."""
        stream = _capture_stream(self.model.device)
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with CAPTURE_LOCK, torch.cuda.stream(stream):
            if batch.shape not in self._compiled:
                batch.step()  # an unloaded batch is all padding
            if torch.cuda.mem_get_info(self.model.device)[0] < _CAPTURE_ROOM:  # a capture cannot reclaim cached memory
                torch.cuda.empty_cache()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # other threads pin images meanwhile
            try:
                batch.step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return graph
