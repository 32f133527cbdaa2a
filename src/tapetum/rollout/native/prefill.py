"""Run many tokens at once into the cache, and draw each sequence's next token."""

from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from tapetum.kernels.attention import cached_attention, tree_attention
from tapetum.kernels.convolution import tree_convolution, windows
from tapetum.kernels.delta_rule import scan, tree_delta_rule
from tapetum.kernels.forest import Runs
from tapetum.kernels.masked import MaskedRow
from tapetum.kernels.rotary import load, rotate_and_store, store
from tapetum.kernels.softmax import draw
from tapetum.kernels.types import DeltaInputs, Rule, Scale
from tapetum.model.native.paged import Decoded, PagedModel
from tapetum.model.native.trees import Tree, TreeRow
from tapetum.rollout.native.cache import Cache, places
from tapetum.rollout.native.dedup import DistinctRows
from tapetum.rollout.sequence import Sequence, by_group
from tapetum.types import Array
from tapetum.utils.device import Event, download, upload


class PrefillRow(TreeRow):
    """Attends for sequences that are not in the cache. A preempted one runs as a branch, and so goes on exactly."""

    def __init__(self, model: PagedModel, cache: Cache, sequences: list[Sequence]) -> None:
        self.groups = by_group(sequences)
        trees = [Tree(group.prompt, [sequence.tokens() for sequence in own]) for group, own in self.groups.items()]
        super().__init__(trees, model)
        self.cache = cache
        self.sequences = [sequence for own in self.groups.values() for sequence in own]
        self.tips = self.forest.tips
        written = [places(group.pages, len(group.prompt)) for group in self.groups]
        written += [places(sequence.pages, len(sequence)) for sequence in self.sequences]
        self._places = upload(np.concatenate(written), model.device)
        self._slots = upload(np.array([sequence.slot for sequence in self.sequences]), model.device)
        self._tips = upload(self.tips, model.device)
        self._tip_segments = upload(self.forest.tip_segments, model.device)

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, scales: tuple[Scale, Scale] | None) -> Tensor:
        q, k = self.rotate(q, k, scales)
        store(self.cache.kv[index], self._places, k, v)
        return tree_attention(q, k, v, self.forest)

    def attend_rotated(self, index: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule, stores: bool) -> Tensor:
        if stores:
            store(self.cache.kv[index], self._places, k, v)
        return super().attend_rotated(index, q, k, v, rule, stores)

    def convolve(self, index: int, x: Tensor, weight: Tensor) -> Tensor:
        self.cache.windows[index][self._slots] = windows(x, self.forest.parents, self._tips, weight.shape[-1] - 1)
        return super().convolve(index, x, weight)

    def recur(self, index: int, inputs: DeltaInputs) -> Tensor:
        out, states = tree_delta_rule(inputs, self.forest)
        self.cache.states[index][self._slots] = torch.cat(states)[self._tip_segments]
        return out

    def earlier_routes(self) -> Array | None:
        """Tokens that ran before keep their experts, so that one record holds for the whole group. -1 is no record."""
        known = next((group.routes for group in self.groups if group.routes is not None), None)
        if known is None:
            return None
        routes = np.full((len(self.ids), *known.shape[1:]), -1, known.dtype)
        for group, tip in zip(self.groups, self.forest.prompt_tips, strict=True):
            if group.routes is not None:
                routes[tip + 1 - len(group.prompt) : tip + 1] = group.routes
        for sequence, start in zip(self.sequences, self.forest.branch_starts, strict=True):
            earlier = np.concatenate([known[:0], *sequence.routes])
            routes[start : start + len(earlier)] = earlier
        return routes

    def record_routes(self, routes: Array) -> None:
        for group, tip in zip(self.groups, self.forest.prompt_tips, strict=True):
            if group.routes is None:
                group.routes = routes[tip + 1 - len(group.prompt) : tip + 1]
        for sequence, start in zip(self.sequences, self.forest.branch_starts, strict=True):
            recorded = sum(map(len, sequence.routes))
            sequence.routes.append(routes[start + recorded : start + len(sequence)])


class ExtendRow(TreeRow):
    """Attends for new tokens of sequences that are in the cache. Each is a tree that has only a trunk."""

    def __init__(self, model: PagedModel, cache: Cache, sequences: list[Sequence]) -> None:
        super().__init__([Tree(sequence.uncached(), []) for sequence in sequences], model)
        self.cache = cache
        self.sequences = sequences
        self.tips = self.forest.prompt_tips
        read = []
        written = []
        for sequence, new in zip(sequences, self.forest.prompt_lengths, strict=True):
            own = places(sequence.pages, len(sequence))
            read.append(np.concatenate([places(sequence.group.pages, len(sequence.group.prompt)), own]))
            written.append(own[-new:])
        self._runs = Runs.extending([len(part) for part in read], self.forest.prompt_lengths, model.device)
        self._read = upload(np.concatenate(read), model.device)
        self._written = upload(np.concatenate(written), model.device)
        self._slots = upload(np.array([sequence.slot for sequence in sequences]), model.device)
        if delta := model.spec.delta:
            self._link_windows(delta.width - 1)
        self.halfway: Event | None = None  # through its layers
        self.distinct = None
        if model.device.type == "cpu":
            self.distinct = DistinctRows.of_extensions(sequences, self.forest.prompt_lengths, self, model.device)
            observations = {sequence.history_key: sequence.history[-1] for sequence in sequences}
            self.distinct_media = [item for observation in observations.values() for item in observation.media]

    def _link_windows(self, kept: int) -> None:
        """For the convolution, the cached windows go behind the row, each as the ancestors of its sequence."""
        tokens = len(self.ids)
        window_starts = tokens + kept * np.arange(len(self.sequences))
        parents = np.append(np.arange(-1, tokens + kept * len(self.sequences) - 1), -1)
        parents[window_starts] = -1
        parents[self.tips + 1 - self.forest.prompt_lengths] = window_starts + kept - 1
        self._parents = upload(parents, self.forest.device)
        self._tips = upload(self.tips, self.forest.device)

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, scales: tuple[Scale, Scale] | None) -> Tensor:
        if index == len(self.cache.kv) // 2:
            self.halfway = Event(q.device)
        q = rotate_and_store(q, k, v, scales, self.cos, self.sin, self.cache.kv[index], self._written)
        keys, values = load(self.cache.kv[index], self._read, q.dtype)
        return cached_attention(q, keys, values, self._runs)

    @cached_property
    def masked(self) -> MaskedRow:
        return MaskedRow.of_extensions(self._runs, np.isin(self.ids, self.placeholders))

    def attend_rotated(self, index: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule, stores: bool) -> Tensor:
        if stores:
            store(self.cache.kv[index], self._written, k, v)
        keys, values = load(self.cache.kv[index], self._read, q.dtype)
        return self.masked.attend(q, keys, values, rule, partial(cached_attention, runs=self._runs))

    def convolve(self, index: int, x: Tensor, weight: Tensor) -> Tensor:
        cached = self.cache.windows[index]
        joined = torch.cat([x, cached[self._slots].flatten(0, 1)])
        cached[self._slots] = windows(joined, self._parents, self._tips, cached.shape[1])
        return tree_convolution(joined, weight, self._parents)[: len(x)]

    def recur(self, index: int, inputs: DeltaInputs) -> Tensor:
        states = self.cache.states[index]
        out, states[self._slots] = scan(inputs.gated(), self.forest.prompts, states[self._slots])
        return out

    def earlier_routes(self) -> None:
        return None

    def record_routes(self, routes: Array) -> None:
        for sequence, own in zip(self.sequences, np.split(routes, self.tips[:-1] + 1), strict=True):
            sequence.routes.append(own)


def _run_layers(model: PagedModel, row: PrefillRow | ExtendRow, tips: Tensor) -> Decoded:
    if isinstance(row, ExtendRow) and (distinct := row.distinct) is not None:
        ids = row.ids[distinct.first.numpy()]
        hidden, routes = model.run_row(ids, row.distinct_media, distinct, None, distinct.spread[tips])
        return Decoded(hidden, None if routes is None else routes[distinct.spread])
    earlier = row.earlier_routes()
    return model.run_row(row.ids, row.media, row, None if earlier is None else upload(earlier, model.device), tips)


class Draws:
    """Runs a row, and draws each sequence's next token. The device is not waited for until they are taken."""

    def __init__(self, model: PagedModel, row: PrefillRow | ExtendRow, version: int) -> None:
        self.row = row
        self.version = version
        tips, tip_of = np.unique(row.tips, return_inverse=True)
        hidden, routes = _run_layers(model, row, upload(tips, model.device))
        logits = model.logits(hidden)
        self._routes = None if routes is None else download(routes)
        self._drawn: list[tuple[list[Sequence], Tensor, Tensor]] = []
        for distribution in dict.fromkeys(sequence.group.distribution for sequence in row.sequences):
            alike = [place for place, one in enumerate(row.sequences) if one.group.distribution == distribution]
            sequences = [row.sequences[place] for place in alike]
            uniforms = upload(np.array([sequence.uniforms[len(sequence.ids)] for sequence in sequences]), model.device)
            own = logits[upload(tip_of[alike], model.device)]
            ids, logprobs = draw(own, model.banned, uniforms, *distribution)
            self._drawn.append((sequences, download(ids), download(logprobs)))
        self._drawn_all = Event(model.device)

    async def take(self, stops: frozenset[int]) -> None:
        await self._drawn_all.reached()
        if self._routes is not None:
            self.row.record_routes(self._routes.numpy().copy())  # out of pinned memory
        for sequences, ids, logprobs in self._drawn:
            for sequence, token, logprob in zip(sequences, ids.tolist(), logprobs.tolist(), strict=True):
                sequence.append([token], [logprob], self.version, stops)
