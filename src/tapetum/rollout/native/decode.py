"""Decoding in bursts: the host plans a batch, and the device then runs several tokens without being waited for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tapetum.device import upload
from tapetum.kernels import use_triton
from tapetum.kernels.convolution import convolution_step
from tapetum.kernels.delta_rule import DeltaInputs, delta_step
from tapetum.kernels.matmul import has_grouped_kernel
from tapetum.kernels.norm import Scale
from tapetum.kernels.paged import Reads, advance, capacity, paged_attention, plan_pieces, tile_rows
from tapetum.kernels.rotary import rotate_and_store
from tapetum.kernels.softmax import draw, project_and_draw
from tapetum.model.decoder import Model
from tapetum.rollout import Meanwhile, Sampling
from tapetum.rollout.native.cache import Cache
from tapetum.rollout.native.jobs import Job
from tapetum.rollout.native.twins import Twins

GPU_BURST = 256
_LEAD = 15  # tokens queued on the device before other threads may compete for the interpreter


class _Batch:
    """Fixed buffers for `rows` completions, and the `Core` that decodes them."""

    def __init__(self, model: Model, cache: Cache, rows: int, pages: int, burst: int, sampling: Sampling) -> None:
        self.model, self.cache, self.rows, self.sampling = model, cache, rows, sampling
        spec = model.spec
        self.twins: Twins | None = None
        self.graph: torch.cuda.CUDAGraph | None = None
        with model.device:
            self.inputs = torch.zeros((3, rows), dtype=torch.int64)
            self.reads = Reads(
                tables=torch.zeros((2 * rows, pages), dtype=torch.int32),
                lengths=torch.zeros(2 * rows, dtype=torch.int32),
                pieces=torch.zeros((capacity(rows, spec.kv_heads), 6), dtype=torch.int32),
                counts=torch.zeros(rows, dtype=torch.int32),
                tile=tile_rows(sampling.group, spec.heads // spec.kv_heads),
            )
            self.turn = torch.zeros(1, dtype=torch.int64)
            self.uniforms, self.logprobs = torch.zeros((2, burst, rows))
            self.ids = torch.zeros((burst, rows), dtype=torch.int64)
            active = spec.experts.active if spec.experts else 0
            self.routes = torch.zeros((burst, rows, len(spec.expert_layers), active), dtype=torch.int16)
        self.tokens, self.positions, self.slots = self.inputs

    def load(self, jobs: Sequence[Job], steps: int) -> None:
        inputs, tables, lengths, uniforms = (
            np.zeros(buffer.shape, dtype)
            for buffer, dtype in zip(
                (self.inputs, *self.reads[:2], self.uniforms), (np.int64, np.int32, np.int32, np.float32), strict=True
            )
        )
        row = 0
        for number, job in enumerate(jobs, self.rows):
            tables[number, : len(job.pages)], lengths[number] = job.pages, len(job.prompt)
            for sample in job.running:
                cached = len(sample.ids) - 1
                inputs[:, row] = sample.ids[-1], job.next_position + cached, sample.slot
                tables[row, : len(sample.pages)], lengths[row] = sample.pages, cached
                coming = sample.uniforms[cached + 1 : cached + 1 + steps]
                uniforms[: len(coming), row] = coming
                row += 1
        members = np.array([len(job.running) for job in jobs])
        prompts, kv_heads = lengths[self.rows : self.rows + len(jobs)], self.model.spec.kv_heads
        plan = plan_pieces(lengths[:row] + (steps + 1) // 2, prompts, members, self.rows, self.reads.tile, kv_heads)
        buffers = (self.inputs, self.uniforms, *self.reads[:4])
        for buffer, values in zip(buffers, (inputs, uniforms, tables, lengths, *plan), strict=True):
            buffer.copy_(upload(values, buffer.device))
        self.turn.zero_()

    def step(self) -> None:
        """One token for every row. It reads and writes device buffers only, so a CUDA graph can hold it."""
        rotary = self.model.rotary
        self.places, self.cos, self.sin = advance(self.reads, self.positions, rotary.frequencies, rotary.gain)
        self.attention = paged_attention(self.reads)
        ids, logprobs, routes = self._draw(self.uniforms.index_select(0, self.turn)[0])
        for record, values in ((self.ids, ids), (self.logprobs, logprobs), (self.routes, routes)):
            if values is not None:
                record.index_copy_(0, self.turn, values[None])
        self.tokens.copy_(ids)
        self.turn += 1

    def _draw(self, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        model, head, twins, sampling = self.model, self.model.head, self.twins, self.sampling
        settings = head.banned, uniforms, sampling.temperature, sampling.top_k, sampling.top_p
        if twins is None:
            x, stream, routes = model.run_unsummed(model.embedding(self.tokens), self)
            return *project_and_draw(head.norm(x, stream)[0], head.weight, *settings), routes
        hidden, routes = model.run_layers(model.embedding(self.tokens[twins.first]), twins)
        return *draw(head.logits(hidden)[twins.spread], *settings), None if routes is None else routes[twins.spread]

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, scales: tuple[Scale, Scale] | None) -> Tensor:
        cache = self.cache.kv[index]
        q = rotate_and_store(q, k, v, scales, self.cos, self.sin, cache, self.places)
        return self.attention(q, cache)

    def convolve(self, index: int, x: Tensor, weight: Tensor) -> Tensor:
        return convolution_step(x, weight, self.cache.windows[index], self.slots)

    def recur(self, index: int, inputs: DeltaInputs) -> Tensor:
        return delta_step(inputs, self.cache.states[index], self.slots)


class Decoder:
    """Keeps one batch, with its CUDA graph, for each padded size. Sequences may span up to `pages` pages."""

    def __init__(self, model: Model, cache: Cache, pages: int) -> None:
        self.model, self.cache, self.pages = model, cache, pages
        weight = model.embedding.weight
        self.burst = GPU_BURST if weight.is_cuda else 1
        self.graphed = weight.is_cuda and use_triton(weight) and (not model.spec.experts or has_grouped_kernel(weight))
        self._batches: dict[tuple[int, Sampling], _Batch] = {}
        self._pool: Any = torch.cuda.graph_pool_handle() if self.graphed else None
        self._stream = torch.cuda.Stream() if self.graphed else None

    @torch.inference_mode()
    def run(
        self, jobs: Sequence[Job], steps: int, sampling: Sampling, stops: frozenset[int], meanwhile: Meanwhile
    ) -> None:
        """`steps` tokens for every running sample. What a sample draws after its end is thrown away."""
        samples = [sample for job in jobs for sample in job.running]
        batch = self._batch(len(samples), sampling)
        batch.load(jobs, steps)
        if self.burst == 1:
            batch.twins = Twins.among(jobs, batch, self.model.device)
        for step in range(steps):
            batch.graph.replay() if batch.graph else batch.step()
            if step == min(steps - 1, _LEAD):
                meanwhile()
        ids, logprobs = (
            record[:steps, : len(samples)].cpu().numpy().T.tolist() for record in (batch.ids, batch.logprobs)
        )
        routes = batch.routes[:steps].cpu().numpy() if self.model.spec.experts else None
        for row, sample in enumerate(samples):
            taken = sample.extend(ids[row], logprobs[row], stops)
            if routes is not None:
                sample.routes.append(routes[:taken, row].copy())

    def _batch(self, live: int, sampling: Sampling) -> _Batch:
        if not self.graphed:
            return _Batch(self.model, self.cache, live, self.pages, self.burst, sampling)
        rows = max(16, 1 << (live - 1).bit_length()) if live <= 128 else -(-live // 64) * 64
        if (rows, sampling) not in self._batches:
            batch = _Batch(self.model, self.cache, rows, self.pages, self.burst, sampling)
            batch.graph = self._capture(batch)
            self._batches[rows, sampling] = batch
        return self._batches[rows, sampling]

    def _capture(self, batch: _Batch) -> torch.cuda.CUDAGraph:
        """Not `torch.cuda.graph`, which empties the allocator's cache and so slows the next update."""
        assert self._stream is not None
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            batch.step()  # compiles the kernels; an unloaded batch is all padding
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # other threads pin images meanwhile
            try:
                batch.step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph
