"""Multi-step decoding: the host lays out a batch, and the device then runs several tokens without being waited for."""

from collections import deque
from typing import Any

import numpy as np
import torch

from tapetum.kernels import use_triton
from tapetum.kernels.delta_rule import SETTLE_EVERY
from tapetum.kernels.paged import tile_rows
from tapetum.model.native.paged import PagedModel
from tapetum.rollout.native.batch import Batch, Records, Shape
from tapetum.rollout.native.cache import Cache
from tapetum.rollout.native.dedup import DistinctRows
from tapetum.rollout.native.drafts import Drafter
from tapetum.rollout.native.graphs import captured
from tapetum.rollout.native.scheduler import DRAFTED_PASSES, MOST_STEPS
from tapetum.rollout.native.verify import DraftBatch
from tapetum.rollout.sequence import Sequence, by_group
from tapetum.utils.device import Event, download, upload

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


class Decoder:
    """Keeps one batch, with its CUDA graph, for each padded size. A prompt or a sequence may have `span` pages.

    `compiled` has the shapes that this model has run in, over any cache.
    """

    def __init__(
        self,
        model: PagedModel,
        cache: Cache,
        drafter: Drafter | None,
        span: int,
        stops: frozenset[int],
        compiled: set[Shape],
    ) -> None:
        self.model = model
        self.cache = cache
        self.drafter = drafter
        self.span = span
        self.stops = stops
        weight = torch.empty(0, dtype=model.dtype, device=model.device)
        self.most_steps = most_steps(model.device)
        self.graphed = weight.is_cuda and use_triton(weight) and model.graphable
        self._is_stop = upload(np.isin(np.arange(len(model.banned)), list(stops)), model.device)
        self._compiled = compiled
        self._batches: dict[Shape, Batch] = {}
        self._pool: Any = torch.cuda.graph_pool_handle() if self.graphed else None

    async def run(self, sequences: list[Sequence], steps: int, width: int, version: int) -> int:
        """Up to `steps` tokens for sequences of one distribution, in passes of `width` tokens of each.

        What one draws after its end is thrown away. Gives the passes, counted for each sequence.
        """
        groups = by_group(sequences)
        sequences = [sequence for own in groups.values() for sequence in own]
        shape = self._shape(sequences, width)
        with torch.inference_mode():
            batch = self._batch(shape)
            batch.load(groups, steps)
        if self.most_steps == width == 1:
            batch.distinct = DistinctRows.among(sequences, batch, self.model.device)
        passes = -(-steps // width)
        queued: deque[Event] = deque()
        for done in range(0, passes, SETTLE_EVERY):
            if len(queued) * SETTLE_EVERY == _QUEUED_STEPS:
                await queued.popleft().reached()
            batch.launch(min(SETTLE_EVERY, passes - done))
            queued.append(Event(self.model.device))
        with torch.inference_mode():
            records = Records(*(download(record[:steps]) for record in batch.records))
            downloaded = Event(self.model.device)
            if (smaller := shape._replace(rows=_next_smaller(shape.rows))) in self._compiled:
                self._batch(smaller)  # its graph is captured while the device is busy
        if self.drafter is not None and width == 1:
            self.drafter.catch_up()
        await downloaded.reached()
        return self._hand_over(records, sequences, version)

    def _hand_over(self, records: Records, sequences: list[Sequence], version: int) -> int:
        ids, logprobs, routes, offsets = (record.numpy().swapaxes(0, 1)[: len(sequences)] for record in records)
        counts = (offsets >= 0).sum(1).tolist()
        passes = 0
        for row, (sequence, count) in enumerate(zip(sequences, counts, strict=True)):
            taken = sequence.append(ids[row, :count].tolist(), logprobs[row, :count].tolist(), version, self.stops)
            passes += taken - int(np.count_nonzero(offsets[row, :taken]))
            if self.model.spec.experts:
                sequence.routes.append(routes[row, :taken].copy())
        return passes

    def _shape(self, sequences: list[Sequence], width: int) -> Shape:
        rows = width * len(sequences)
        shared = max((layer.heads // layer.kv_heads for layer in self.model.kv_shapes), default=1)
        tile = tile_rows(width * max(sequence.group.size for sequence in sequences), shared)
        return Shape(_padded(rows) if self.graphed else rows, tile, sequences[0].group.distribution, width)

    def _batch(self, shape: Shape) -> Batch:
        if shape in self._batches:
            return self._batches[shape]
        if len(self._batches) >= _MOST_GRAPHS:
            del self._batches[next(iter(self._batches))]
        arguments = self.model, self.cache, shape, self.span
        if self.drafter is None or shape.width == 1:
            batch = Batch(*arguments, self.most_steps, self._is_stop)
        else:
            batch = DraftBatch(self.drafter, *arguments, shape.width * DRAFTED_PASSES, self._is_stop)
        if self.graphed:
            batch.graph = captured(batch.step, self.model.device, self._pool, is_new=shape not in self._compiled)
            self._compiled.add(shape)
            self._batches[shape] = batch
        return batch
