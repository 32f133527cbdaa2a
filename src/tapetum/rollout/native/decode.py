"""Multi-step decoding: the host lays out a batch, and the device then runs several tokens without being waited for."""

from collections import deque
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tapetum.kernels import use_triton
from tapetum.kernels.convolution import convolution_step
from tapetum.kernels.delta_rule import SETTLE_EVERY, delta_step, settle
from tapetum.kernels.matmul import has_grouped_kernel
from tapetum.kernels.paged import advance, capacity, paged_attention, split_kv, tile_rows
from tapetum.kernels.rotary import rotate_and_store
from tapetum.kernels.softmax import draw, project_and_draw
from tapetum.kernels.types import DeltaInputs, Reads, Rows, Scale
from tapetum.model.native.decoder import Model
from tapetum.rollout.native.cache import Cache
from tapetum.rollout.native.dedup import DistinctRows
from tapetum.rollout.native.scheduler import MOST_STEPS
from tapetum.rollout.sequence import Distribution, Sequence, SequenceGroup, by_group
from tapetum.utils.device import CAPTURE_LOCK, GIB, Event, Mirrored, download, upload

_CAPTURE_ROOM = 2 * GIB
_MOST_GRAPHS = 128  # each client of a server may bring its own temperature
_CPU_STEPS = 1  # nothing is gained by running ahead
_QUEUED_STEPS = 48  # on the device. A longer queue could block the host, which has other coroutines to run


def most_steps(device: torch.device) -> int:
    return MOST_STEPS if device.type == "cuda" else _CPU_STEPS


class _Shape(NamedTuple):
    """All that a CUDA graph depends on."""

    rows: int
    tile: int
    distribution: Distribution


class _Batch:
    """Fixed buffers for a number of rows, and the `AttentionBackend` that decodes them."""

    def __init__(self, model: Model, cache: Cache, shape: _Shape, span: int, steps: int, is_stop: Tensor) -> None:
        self.model = model
        self.cache = cache
        self.rows = rows = shape.rows
        self.distribution = shape.distribution
        self.is_stop = is_stop
        self.distinct: DistinctRows | None = None
        self.graph: torch.cuda.CUDAGraph | None = None
        spec = model.spec
        self.inputs = Mirrored(
            model.device,
            state=((4, rows), torch.int64),
            done_steps=((1,), torch.int64),
            tables=((2 * rows, span), torch.int32),
            lengths=((2 * rows,), torch.int32),
            pieces=((capacity(rows, spec.kv_heads), 6), torch.int32),
            counts=((rows,), torch.int32),
            uniforms=((steps, rows), torch.float32),
        )
        inputs = self.inputs.tensors
        self.done_steps = inputs["done_steps"]
        self.uniforms = inputs["uniforms"]
        self.state = Rows(*inputs["state"])
        self.reads = Reads(inputs["tables"], inputs["lengths"], inputs["pieces"], inputs["counts"], shape.tile)
        with model.device:
            self.logprobs = torch.zeros((steps, rows))
            self.ids = torch.zeros((steps, rows), dtype=torch.int64)
            active = spec.experts.active if spec.experts else 0
            self.routes = torch.zeros((steps, rows, len(spec.expert_layers), active), dtype=torch.int16)

    def load(self, groups: dict[SequenceGroup, list[Sequence]], steps: int) -> None:
        host = self.inputs.cleared()
        state, tables, lengths = host["state"], host["tables"], host["lengths"]
        row = 0
        for prompt_row, (group, sequences) in enumerate(groups.items(), self.rows):
            tables[prompt_row, : len(group.pages)] = group.pages
            lengths[prompt_row] = len(group.prompt)
            for sequence in sequences:
                drawn = len(sequence.ids)
                state[:, row] = sequence.ids[-1], sequence.turn_position + drawn - 1, sequence.slot, sequence.remaining
                tables[row, : len(sequence.pages)] = sequence.pages
                lengths[row] = len(sequence) - 1
                coming = sequence.uniforms[drawn : drawn + steps]
                host["uniforms"][: len(coming), row] = coming
                row += 1
        members = np.array([len(sequences) for sequences in groups.values()])
        midway = lengths[:row] + (steps + 1) // 2
        prompts = lengths[self.rows : self.rows + len(groups)]
        kv_heads = self.model.spec.kv_heads
        host["pieces"][:], host["counts"][:] = split_kv(midway, prompts, members, self.rows, self.reads.tile, kv_heads)
        self.inputs.upload()
        if self.cache.states:  # a row that ends loses its slot, with writes still pending there
            self.loaded_slots = self.state.slots.clone()

    def step(self) -> None:
        """One token for every row. It reads and writes device buffers only, so a CUDA graph can hold it."""
        rotary = self.model.rotary
        self.places, self.cos, self.sin = advance(self.reads, self.state, self.is_stop, rotary.frequencies, rotary.gain)
        self.attention = paged_attention(self.reads)
        ids, logprobs, routes = self._draw(self.uniforms.index_select(0, self.done_steps)[0])
        for record, values in ((self.ids, ids), (self.logprobs, logprobs), (self.routes, routes)):
            if values is not None:
                record.index_copy_(0, self.done_steps, values[None])
        self.state.tokens.copy_(ids)
        self.done_steps += 1

    def _draw(self, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        model = self.model
        head = model.head
        if self.distinct is None:
            x, stream, routes = model.run_unsummed(model.embedding(self.state.tokens), self)
            normed, _ = head.norm(x, stream)
            return *project_and_draw(normed, head.weight, head.banned, uniforms, *self.distribution), routes
        spread = self.distinct.spread
        hidden, routes = model.run_layers(model.embedding(self.state.tokens[self.distinct.first]), self.distinct)
        ids, logprobs = draw(head.logits(hidden)[spread], head.banned, uniforms, *self.distribution)
        return ids, logprobs, None if routes is None else routes[spread]

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, scales: tuple[Scale, Scale] | None) -> Tensor:
        cache = self.cache.kv[index]
        q = rotate_and_store(q, k, v, scales, self.cos, self.sin, cache, self.places)
        return self.attention(q, cache)

    def convolve(self, index: int, x: Tensor, weight: Tensor) -> Tensor:
        return convolution_step(x, weight, self.cache.windows[index], self.state.slots)

    def recur(self, index: int, inputs: DeltaInputs) -> Tensor:
        cache = self.cache
        return delta_step(inputs, cache.states[index], cache.pending[index], self.state.slots, self.done_steps)

    @torch.inference_mode()
    def launch(self, steps: int) -> None:
        """Queues that many tokens, and then the delta nets' writes."""
        for _ in range(steps):
            (self.graph.replay if self.graph else self.step)()
        for states, pending in zip(self.cache.states, self.cache.pending, strict=True):
            settle(states, pending, self.loaded_slots)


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
    """Keeps one batch, with its CUDA graph, for each padded size. A prompt or a sequence may have `span` pages."""

    def __init__(self, model: Model, cache: Cache, span: int, stops: frozenset[int]) -> None:
        self.model = model
        self.cache = cache
        self.span = span
        self.stops = stops
        weight = model.embedding.weight
        self.most_steps = most_steps(model.device)
        self.graphed = weight.is_cuda and use_triton(weight) and (not model.spec.experts or has_grouped_kernel(weight))
        self._is_stop = upload(np.isin(np.arange(model.spec.vocab), list(stops)), model.device)
        self._batches: dict[_Shape, _Batch] = {}
        self._pool: Any = torch.cuda.graph_pool_handle() if self.graphed else None

    async def run(self, sequences: list[Sequence], steps: int, version: int) -> None:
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
        await downloaded.reached()
        ids, logprobs = (values.numpy().T[: len(sequences)].tolist() for values in drawn)
        for row, sequence in enumerate(sequences):
            taken = sequence.append(ids[row], logprobs[row], version, self.stops)
            if routes is not None:
                sequence.routes.append(routes[:taken, row].copy())

    def _shape(self, sequences: list[Sequence]) -> _Shape:
        spec = self.model.spec
        rows = _padded(len(sequences)) if self.graphed else len(sequences)
        tile = tile_rows(max(sequence.group.size for sequence in sequences), spec.heads // spec.kv_heads)
        return _Shape(rows, tile, sequences[0].group.distribution)

    def _batch(self, shape: _Shape) -> _Batch:
        if shape in self._batches:
            return self._batches[shape]
        if len(self._batches) >= _MOST_GRAPHS:
            del self._batches[next(iter(self._batches))]
        batch = _Batch(self.model, self.cache, shape, self.span, self.most_steps, self._is_stop)
        if self.graphed:
            batch.graph = self._capture(batch)
            self._batches[shape] = batch
        return batch

    def _capture(self, batch: _Batch) -> torch.cuda.CUDAGraph:
        """Not `torch.cuda.graph`, which always empties the allocator's cache and so slows the next update."""
        stream = _capture_stream(self.model.device)
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with CAPTURE_LOCK, torch.cuda.stream(stream):
            batch.step()  # compiles the kernels; an unloaded batch is all padding
            if torch.cuda.mem_get_info(self.model.device)[0] < _CAPTURE_ROOM:  # a capture cannot reclaim cached memory
                torch.cuda.empty_cache()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # other threads pin images meanwhile
            try:
                batch.step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return graph
