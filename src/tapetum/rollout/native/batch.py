"""The fixed buffers of a decode batch, and one step over them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tapetum.kernels.convolution import convolution_step
from tapetum.kernels.delta_rule import delta_step, settle
from tapetum.kernels.paged import Shared, advance, capacity, paged_attention, split_kv
from tapetum.kernels.rotary import rotate_and_store, store
from tapetum.kernels.types import CAUSAL, DeltaInputs, Distribution, Reads, Rows, Rule, Scale
from tapetum.model.native.paged import Drawn, PagedModel
from tapetum.rollout.native.cache import Cache
from tapetum.rollout.native.dedup import DistinctRows
from tapetum.rollout.sequence import Sequence, SequenceGroup
from tapetum.types import Array
from tapetum.utils.device import Mirrored

Groups = dict[SequenceGroup, list[Sequence]]


class Shape(NamedTuple):
    """All that a CUDA graph depends on."""

    rows: int
    tile: int
    distribution: Distribution
    width: int  # rows for each sequence: its last token, and then its draft


class Records(NamedTuple):
    """What has been drawn, as [steps, sequences]."""

    ids: Tensor
    logprobs: Tensor
    routes: Tensor
    offsets: Tensor  # of each token in its pass, and -1 where drafts have not come so far


class Batch:
    """A row for each sequence. It is the `AttentionBackend` that decodes them, for up to `steps` tokens at a time."""

    def __init__(self, model: PagedModel, cache: Cache, shape: Shape, span: int, steps: int, is_stop: Tensor) -> None:
        self.model = model
        self.cache = cache
        self.rows = rows = shape.rows
        self.width = shape.width
        self.distribution = shape.distribution
        self.is_stop = is_stop
        self.distinct: DistinctRows | None = None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.kv_heads = max((layer.kv_heads for layer in model.kv_shapes), default=1)
        spec = model.spec
        columns = rows // shape.width
        self.inputs = Mirrored(
            model.device,
            state=((4, rows), torch.int64),
            done_steps=((1,), torch.int64),
            tables=((2 * rows, span), torch.int32),
            lengths=((2 * rows,), torch.int32),
            starts=((2 * rows,), torch.int32),
            pieces=((capacity(rows, self.kv_heads, 1 + (self.width > 1)), 6), torch.int32),
            counts=((rows,), torch.int32),
            uniforms=((steps, columns), torch.float32),
        )
        inputs = self.inputs.tensors
        self.done_steps = inputs["done_steps"]
        self.uniforms = inputs["uniforms"]
        self.state = Rows(*inputs["state"])
        self.reads = Reads(
            inputs["tables"], inputs["lengths"], inputs["pieces"], inputs["counts"], shape.tile, inputs["starts"]
        )
        with model.device:
            self.frequencies = torch.zeros(2) if model.rotary is None else model.rotary.frequencies
            active = spec.experts.active if spec.experts else 0
            self.records = Records(
                torch.zeros((steps, columns), dtype=torch.int64),
                torch.zeros((steps, columns)),
                torch.zeros((steps, columns, len(spec.expert_layers), active), dtype=torch.int16),
                torch.zeros((steps, columns), dtype=torch.int8),
            )

    def load(self, groups: Groups, steps: int) -> None:
        host = self.inputs.cleared()
        prompts = self._load_prompts(host, groups)
        sequences = [sequence for own in groups.values() for sequence in own]
        for column, sequence in enumerate(sequences):
            coming = sequence.uniforms[len(sequence.ids) :][:steps]
            host["uniforms"][: len(coming), column] = coming
        self._load_sequences(host, sequences, prompts, steps)
        self.inputs.upload()
        if self.cache.states:  # a row that ends loses its slot, with writes still pending there
            self.loaded_slots = self.state.slots.clone()

    def _load_sequences(self, host: dict[str, Array], sequences: list[Sequence], prompts: Shared, steps: int) -> None:
        state, tables, lengths = host["state"], host["tables"], host["lengths"]
        for row, sequence in enumerate(sequences):
            state[:, row] = sequence.ids[-1], sequence.position, sequence.slot, sequence.remaining
            tables[row, : len(sequence.pages)] = sequence.pages
            lengths[row] = len(sequence) - 1
        self._split(host, lengths[: len(sequences)] + (steps + 1) // 2, [prompts])

    def _load_prompts(self, host: dict[str, Array], groups: Groups) -> Shared:
        for row, group in enumerate(groups, self.rows):
            host["tables"][row, : len(group.pages)] = group.pages
            host["lengths"][row] = len(group.prompt)
        members = self.width * np.array([len(sequences) for sequences in groups.values()])
        lengths = host["lengths"][self.rows : self.rows + len(groups)]
        host["starts"][: members.sum()] = lengths.repeat(members)
        return Shared(lengths, members)

    def _split(self, host: dict[str, Array], own: Array, levels: list[Shared]) -> None:
        host["pieces"][:], host["counts"][:] = split_kv(own, levels, self.rows, self.reads.tile, self.kv_heads)

    def step(self) -> None:
        """One token for every row. It reads and writes device buffers only, so a CUDA graph can hold it."""
        drawn = self._draw(self.uniforms.index_select(0, self.done_steps)[0])
        for record, values in zip(self.records, drawn, strict=False):
            if values is not None:
                record.index_copy_(0, self.done_steps, values[None])
        self.state.tokens.copy_(drawn[0])
        self.done_steps += 1

    def _draw(self, uniforms: Tensor) -> Drawn:
        model, tokens = self.model, self.state.tokens
        gain = 1.0 if model.rotary is None else model.rotary.gain
        self.places, self.cos, self.sin = advance(self.reads, self.state, self.is_stop, self.frequencies, gain)
        self.attention = paged_attention(self.reads)
        if (distinct := self.distinct) is None:
            return model.draw_next(tokens, self, uniforms, self.distribution)
        return model.draw_next(tokens[distinct.first], distinct, uniforms, self.distribution, distinct.spread)

    @property
    def positions(self) -> Tensor:
        return (self.state.positions - 1).expand(3, -1)

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, scales: tuple[Scale, Scale] | None) -> Tensor:
        cache = self.cache.kv[index]
        q = rotate_and_store(q, k, v, scales, self.cos, self.sin, cache, self.places)
        return self.attention(q, cache, CAUSAL)

    def attend_rotated(self, index: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule, stores: bool) -> Tensor:
        if stores:
            store(self.cache.kv[index], self.places, k, v)
        return self.attention(q, self.cache.kv[index], rule)

    def convolve(self, index: int, x: Tensor, weight: Tensor) -> Tensor:
        return convolution_step(x, weight, self.cache.windows[index], self.state.slots)

    def recur(self, index: int, inputs: DeltaInputs) -> Tensor:
        cache = self.cache
        return delta_step(inputs, cache.states[index], cache.pending[index], self.state.slots, self.done_steps)

    @torch.inference_mode()
    def launch(self, passes: int) -> None:
        """Queues that many passes, and then the delta nets' writes."""
        for _ in range(passes):
            (self.graph.replay if self.graph else self.step)()
        for states, pending in zip(self.cache.states, self.cache.pending, strict=True):
            settle(states, pending, self.loaded_slots)
