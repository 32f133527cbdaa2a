"""The forward path of training: a micro-batch in, log-probabilities out. A single device runs one whole stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tapetum.learn.packing import MicroBatch, Siblings, pack, tokens_in
from tapetum.memory.activations import TokenLimits
from tapetum.model.base import TrainableModel
from tapetum.model.lora import LoraState
from tapetum.model.native.decoder import Model, Visual
from tapetum.model.native.trees import TreeRow, filler
from tapetum.model.vision.features import FeatureCache
from tapetum.parallel.collectives import ContextParallelBackend, TokenSplit, sum_over
from tapetum.types import Array
from tapetum.utils.device import upload

_UNSPLIT = TokenSplit()


class Scored(NamedTuple):
    logprobs: Tensor  # of the sampled tokens, end to end
    entropy: Tensor
    rerouted: Tensor | None  # for each token and expert layer: would the router now choose other experts?


class _Predicted(NamedTuple):
    rows: Tensor  # the tokens that predict
    targets: Tensor
    places: Tensor  # among the micro-batch's `total` sampled tokens
    total: int

    def among_all(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.total).index_copy(0, self.places, values[: len(self.places)])


@dataclass(frozen=True)
class ScoringModel:
    """The policy or a frozen model. Two of them may share a stage, or a tower."""

    stage: "BaseStage"
    features: FeatureCache | None
    replay: bool  # take the experts that the sampler chose
    lora: LoraState = "trained"


class StageInput:
    """A module's argument, and so no dataclass, which FSDP2 would search for tensors."""

    def __init__(self, model: ScoringModel, batch: MicroBatch, temperature: float) -> None:
        self.model = model
        self.batch = batch
        self.temperature = temperature


class BaseStage(nn.Module):
    """Its `forward` takes a `StageInput`, and gives `Scored` unless a later stage follows."""

    model: TrainableModel
    first = True

    def pack(self, groups: Sequence[Siblings], limits: TokenLimits) -> list[MicroBatch]:
        """Lays trees out in the rows that this kind of model takes."""
        sizes = [(row, sum(map(tokens_in, row))) for row in pack(groups, limits.target, limits.limit)]
        return [MicroBatch(row, limits.recomputed_share(size), size <= limits.kept_logits) for row, size in sizes]


def touching_tower(x: Tensor, features: FeatureCache | None) -> Tensor:
    """Ranks reduce the gradients that exist, so all of a trained tower needs them, whatever was run."""
    if features is None or not features.trained or not torch.is_grad_enabled():
        return x
    return x + 0 * sum(weight.flatten()[0] for weight in features.tower.parameters())


class Stage(BaseStage):
    """A rank's layers, on its share of a row's tokens. `model` may be a part of the whole.

    `deepstack` counts the levels of image features that are added after the first layers.
    """

    model: Model

    def __init__(self, model: Model, split: TokenSplit = _UNSPLIT, deepstack: int = 0) -> None:
        super().__init__()
        self.model = model
        self.split = split
        self.deepstack = deepstack
        self.device = model.device
        numbers = [int(name) for name in model.layers]
        self.numbers = range(numbers[0], numbers[-1] + 1)
        self.first = self.numbers.start == 0
        self.last = self.numbers.stop == model.spec.layers

    def tokens(self, batch: MicroBatch) -> int:
        """On each of the ranks that share it."""
        return max(1, -(-len(batch) // self.split.degree))

    def channels(self, layer: int) -> int:
        """What reaches the stage that begins with `layer`: the hidden state, and DeepStack's levels yet to come."""
        return 1 + max(0, self.deepstack - layer)

    def forward(self, inputs: StageInput, incoming: Tensor | None = None) -> Tensor | Scored:
        """Between stages travels float32 [tokens, channels, hidden]. Rows past the rank's tokens are ignored."""
        batch = inputs.batch
        size = self.tokens(batch)
        own = slice(self.split.rank * size, (self.split.rank + 1) * size)
        padding = size * self.split.degree - len(batch)
        trees = batch.trees
        if padding:
            trees.append(filler(padding))
        row = TreeRow(trees, self.model)
        recomputed = math.ceil(len(self.numbers) * batch.recomputed_share) if torch.is_grad_enabled() else 0
        sampled = None
        if (routes := batch.routes) is not None:
            filler_start = row.forest.prompt_tokens - padding  # it is the last of the prompts
            sampled = upload(np.insert(routes, np.full(padding, filler_start), -1, 0)[own], self.device)

        if incoming is None:
            x, visual = self._embed(row, inputs.model.features, own, recomputed > 0)
        else:
            x, visual = self._unpack(incoming[:size])
        backend = row if self.split.context is None else ContextParallelBackend(row, self.split.context)
        replay = sampled if inputs.model.replay else None
        if not self.last:
            return self._pack(self.model.run_layers(x, backend, visual, replay, recomputed).hidden, visual)
        predicted = self._predicted(batch, row.forest.paths, own)
        if self.split.degree == 1:
            hidden, preferred = self.model.run_layers(x, backend, visual, replay, recomputed, predicted.rows)
        else:  # a layer may gather the ranks' tokens, so each must keep equally many
            hidden, preferred = self.model.run_layers(x, backend, visual, replay, recomputed)
            hidden = hidden.index_select(0, predicted.rows)
        logprobs, entropy = (
            sum_over(predicted.among_all(values), self.split.group)
            for values in self.model.head(hidden, predicted.targets, inputs.temperature, batch.keeps_logits)
        )
        if sampled is None or preferred is None:
            return Scored(logprobs, entropy, None)
        return Scored(logprobs, entropy, _rerouted(preferred, sampled[:, -preferred.shape[1] :]))

    def _embed(
        self, row: TreeRow, features: FeatureCache | None, own: slice, recompute: bool
    ) -> tuple[Tensor, Visual | None]:
        x, visual = self.model.embed(row.ids, row.media, features, own, recompute)
        if visual is None or self.model.spec.family.opaque:  # which may not use its last layers
            x = touching_tower(x, features)
        return x, visual

    def _unpack(self, incoming: Tensor) -> tuple[Tensor, Visual | None]:
        x, *levels = incoming.unbind(1)
        if not levels:
            return x.contiguous(), None
        added = [x] * (self.numbers.start + 1)  # never read; they keep the levels at their numbers
        return x.contiguous(), Visual(torch.arange(len(x), device=self.device), (*added, *levels))

    def _pack(self, hidden: Tensor, visual: Visual | None) -> Tensor:
        channels = self.channels(self.numbers.stop)
        if visual is None or channels == 1:
            return F.pad(hidden[:, None], (0, 0, 0, channels - 1))
        coming = visual.levels[self.numbers.stop + 1 :]
        levels = [torch.zeros_like(hidden).index_copy(0, visual.places, level.float()) for level in coming]
        return torch.stack([hidden, *levels], 1)

    def _predicted(self, batch: MicroBatch, paths: Array, own: slice) -> _Predicted:
        """Each rank scores the sampled tokens that its own tokens predict."""
        samples = batch.samples
        mask = np.concatenate([np.zeros(0, bool), *(sample.mask for sample in samples)])
        ids = np.concatenate([np.zeros(0, np.int64), *(sample.targets for sample in samples)])
        predictors = paths[mask]
        mine = np.flatnonzero((predictors >= own.start) & (predictors < own.stop))
        if len(mine):
            rows = upload(predictors[mine] - own.start, self.device)
            targets = upload(ids[mine], self.device)
        else:  # the head has to run on every rank, so it scores some token that is not banned
            rows = torch.zeros(1, dtype=torch.int64, device=self.device)
            targets = self.model.head.banned.byte().argmin()[None]
        return _Predicted(rows, targets, upload(mine, self.device), len(ids))


def _rerouted(preferred: Tensor, sampled: Tensor) -> Tensor:
    differs = (preferred[..., None] != sampled[..., None, :]).all(-1).any(-1)
    return differs & (sampled[..., 0] >= 0)
