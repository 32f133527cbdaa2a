"""Run each prompt once, fill the cache, and draw the next token of every completion."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tapetum.device import upload
from tapetum.kernels.attention import tree_attention
from tapetum.kernels.convolution import windows
from tapetum.kernels.delta_rule import DeltaInputs, tree_delta_rule
from tapetum.kernels.norm import Scale
from tapetum.kernels.paged import PAGE
from tapetum.kernels.rotary import store
from tapetum.kernels.softmax import draw
from tapetum.model.decoder import Model
from tapetum.model.trees import Tree, TreeRow
from tapetum.rollout import Sampling
from tapetum.rollout.native.cache import Cache
from tapetum.rollout.native.jobs import Job, Sample
from tapetum.types import Array


def _places(pages: list[int], tokens: int) -> Array:
    return (np.array(pages, np.int64)[:, None] * PAGE + np.arange(PAGE)).ravel()[:tokens]


class _CachingRow(TreeRow):
    """A row of trees that also leaves its keys, values and last states in the cache."""

    def __init__(self, model: Model, cache: Cache, jobs: Sequence[Job]) -> None:
        trees = [Tree(job.prompt, [np.array(sample.ids, np.int64) for sample in job.running]) for job in jobs]
        super().__init__(trees, model.rotary, model.device)
        self.cache, self.samples = cache, [sample for job in jobs for sample in job.running]
        places = [_places(job.pages, len(job.prompt)) for job in jobs]
        places += [_places(sample.pages, len(sample.ids)) for sample in self.samples]
        self.places = upload(np.concatenate(places), model.device)
        per_sample = np.stack([[sample.slot for sample in self.samples], self.forest.tips, self.forest.tip_segments])
        self.slots, self.tips, self.tip_segments = upload(per_sample, model.device)

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, scales: tuple[Scale, Scale] | None) -> Tensor:
        q, k = self.rotate(q, k, scales)
        store(self.cache.kv[index], self.places, k, v)
        return tree_attention(q, k, v, self.forest)

    def convolve(self, index: int, x: Tensor, weight: Tensor) -> Tensor:
        self.cache.windows[index][self.slots] = windows(x, self.forest.parents, self.tips, weight.shape[-1] - 1)
        return super().convolve(index, x, weight)

    def recur(self, index: int, inputs: DeltaInputs) -> Tensor:
        out, states = tree_delta_rule(inputs, self.forest)
        self.cache.states[index][self.slots] = torch.cat(states)[self.tip_segments]
        return out


def prefill(model: Model, cache: Cache, jobs: Sequence[Job], sampling: Sampling, stops: frozenset[int]) -> None:
    """A completion that was parked runs again as a branch, and so goes on exactly where it was."""
    row = _CachingRow(model, cache, jobs)
    hidden, routes = model(row, _earlier_routes(jobs, model.device))
    tips, spread = (upload(part, model.device) for part in np.unique(row.forest.tips, return_inverse=True))
    uniforms = upload(np.array([sample.uniforms[len(sample.ids)] for sample in row.samples]), model.device)
    logits = model.head.logits(hidden[tips])[spread]
    ids, logprobs = draw(logits, model.head.banned, uniforms, sampling.temperature, sampling.top_k, sampling.top_p)
    if routes is not None:
        _record_routes(jobs, row.samples, routes.cpu().numpy())
    for sample, token, logprob in zip(row.samples, ids.tolist(), logprobs.tolist(), strict=True):
        sample.extend([token], [logprob], stops)


def _earlier_routes(jobs: Sequence[Job], device: torch.device) -> Tensor | None:
    """Tokens that ran before keep their experts, so that one record holds for the whole group. -1 is no record."""
    known = next((job.routes for job in jobs if job.routes is not None), None)
    if known is None:
        return None

    def unknown(tokens: int) -> Array:
        return np.full((tokens, *known.shape[1:]), -1, known.dtype)

    parts = [unknown(len(job.prompt)) if job.routes is None else job.routes for job in jobs]
    parts += [part for job in jobs for sample in job.running if sample.ids for part in (*sample.routes, unknown(1))]
    return upload(np.concatenate(parts), device)


def _record_routes(jobs: Sequence[Job], samples: Sequence[Sample], routes: Array) -> None:
    lengths = [len(job.prompt) for job in jobs] + [len(sample.ids) for sample in samples]
    parts = np.split(routes, np.cumsum(lengths)[:-1])
    for job, part in zip(jobs, parts, strict=False):
        job.routes = part if job.routes is None else job.routes
    for sample, part in zip(samples, parts[len(jobs) :], strict=True):
        sample.routes.append(part[-1:])
