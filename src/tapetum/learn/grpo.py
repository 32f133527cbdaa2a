"""A GRPO step, the same for every back end. A back end runs micro-batches, and owns weights and optimizer."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tapetum.config import Config
from tapetum.device import upload
from tapetum.learn.advantages import counts_in_loss
from tapetum.learn.losses import Tokens, token_losses
from tapetum.learn.packing import Bough, MicroBatch, merge_copies
from tapetum.model.decoder import Model
from tapetum.model.flops import decoder_flops, tower_flops
from tapetum.types import Array, Group


class Scored(NamedTuple):
    logprobs: Tensor  # of the completions' tokens, end to end
    entropy: Tensor
    rerouted: Tensor | None  # for each token and expert layer: would the router now choose other experts?


Finish = Callable[[MicroBatch, Scored], Tensor | None]  # gives the loss, where there is to be a backward pass


def rerouted(preferred: Tensor, sampled: Tensor) -> Tensor:
    return (preferred[..., None] != sampled[..., None, :]).all(-1).any(-1)


class _Means:
    """Weighted means, summed on the device so that no micro-batch waits for the one before."""

    def __init__(self) -> None:
        self._sums: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, name: str, values: Tensor, weights: Tensor) -> None:
        self._sums[name].append(torch.stack([(values * weights).sum(), weights.sum()]))

    def sums(self, name: str) -> list[float]:
        return torch.stack(self._sums[name]).sum(0).tolist() if name in self._sums else [0.0, 0.0]


class GrpoLearner(ABC):
    def __init__(self, model: Model, config: Config, device: torch.device) -> None:
        self.model, self.config, self.device, self.version = model, config, device, 0
        self.counts = True  # of the ranks that run one micro-batch together, only one does

    @abstractmethod
    def deal(self, boughs: list[Bough]) -> list[MicroBatch]:
        """This rank's micro-batches. One without boughs is filler, which keeps the ranks in step."""

    @abstractmethod
    def run(self, plan: list[MicroBatch], finish: Finish, reference: bool = False) -> None:
        """Score each micro-batch and hand it to `finish`. With gradients enabled, run backward from what that gives."""

    @abstractmethod
    def step(self, lr: float) -> float:
        """Apply and clear the gradients. Gives their norm; if that is not finite, nothing is updated."""

    def summed(self, figures: Array) -> Array:
        """Over all ranks."""
        return figures

    def update(self, groups: Sequence[Group], lr: float) -> dict[str, float | None]:
        count, means = min(self.config.algorithm.updates, len(groups)), _Means()
        shares = [groups[len(groups) * part // count : len(groups) * (part + 1) // count] for part in range(count)]
        plans = [self.plan(share) for share in shares]
        for plan in plans[1:]:
            self._remember(plan, "old")
        if not any(plans):  # nothing to learn from, but the sampler is still checked
            self._compare([Bough(groups[0], merge_copies(groups[0].completions[:1]))], means)
        losses, norms = [], []
        for share, plan in zip(shares, plans, strict=True):
            losses.append(self.accumulate(share, plan, means))
            norms.append(self.step(lr))
        self.version += 1
        batches = [batch for plan in plans for batch in plan if batch.boughs]
        own = [sum(map(len, batches)), sum(map(self._flops, batches)), *map(float, losses)]
        tokens, flops, *totals = self.summed(np.array(own if self.counts else [0] * len(own), np.float64)).tolist()
        applied = [pair for pair in zip(totals, norms, strict=True) if math.isfinite(pair[1])]
        loss, norm = np.mean(applied, 0).tolist() if applied else (None, None)
        optional = {"kl": self.config.algorithm.kl, "rerouted": self.model.spec.experts}
        names = ["logprob_gap", "entropy", "clipped", *filter(optional.get, optional)]
        return {
            "loss": loss,
            "grad_norm": norm,
            **self._resolve(means, names),
            "skipped_updates": len(norms) - len(applied),
            "trained_tokens": int(tokens),
            "flops": flops,
        }

    def gap(self, groups: Sequence[Group]) -> float:
        means, boughs = _Means(), []
        for group in groups:
            boughs.append(Bough(group, merge_copies([replace(c, version=self.version) for c in group.completions])))
        self._compare(boughs, means)
        return self._resolve(means, ["logprob_gap"])["logprob_gap"] or 0.0

    def free_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def plan(self, groups: Sequence[Group]) -> list[MicroBatch]:
        """A completion without advantage has no gradient, unless there is a KL term, and is not run."""
        algorithm, boughs = self.config.algorithm, []
        for group in groups:
            useful = [c for c in group.completions if counts_in_loss(c, algorithm) and (c.advantage or algorithm.kl)]
            if useful:
                boughs.append(Bough(group, merge_copies(useful)))
        return self.deal(boughs)

    def accumulate(self, groups: Sequence[Group], plan: list[MicroBatch], means: _Means | None = None) -> Tensor:
        """Add the gradient of the loss over `groups`, and give that loss. Tied groups count in its denominator."""
        algorithm = self.config.algorithm
        lengths = [len(c.ids) for group in groups for c in group.completions if counts_in_loss(c, algorithm)]
        total = torch.zeros((), device=self.device)

        def loss_of(batch: MicroBatch, scored: Scored) -> Tensor:
            if not batch.boughs:
                return scored.logprobs.sum()  # of nothing, but its backward pass reaches every layer
            losses, tokens = self._losses(batch, scored, means or _Means())
            if algorithm.averaging == "sequence":
                loss = (losses / tokens.lengths).sum() / len(lengths)
            else:
                constant = algorithm.averaging == "constant"
                loss = losses.sum() / (len(lengths) * self.config.rollout.max_new_tokens if constant else sum(lengths))
            total.add_(loss.detach())
            return loss

        if algorithm.kl:
            self._remember(plan, "reference")
        self.run(plan, loss_of)
        return total

    @torch.no_grad()
    def _remember(self, plan: list[MicroBatch], field: str) -> None:
        self.run(plan, lambda batch, scored: setattr(batch, field, scored.logprobs), reference=field == "reference")

    @torch.no_grad()
    def _compare(self, boughs: list[Bough], means: _Means) -> None:
        def record(batch: MicroBatch, scored: Scored) -> None:
            if batch.boughs:
                self._losses(batch, scored, means)

        self.run(self.deal(boughs), record)

    def _resolve(self, means: _Means, names: list[str]) -> dict[str, float | None]:
        sums = self.summed(np.array([means.sums(name) for name in names])).tolist()
        return {name: total / weight if weight else None for name, (total, weight) in zip(names, sums, strict=True)}

    def _losses(self, batch: MicroBatch, scored: Scored, means: _Means) -> tuple[Tensor, Tokens]:
        completions = [branch.completion for branch in batch.branches]
        sizes = np.array([len(completion.ids) for completion in completions])
        each: list[Any] = [
            [completion.advantage for completion in completions],
            [branch.copies for branch in batch.branches],
            [completion.version == self.version for completion in completions],
            sizes,
            np.arange(len(sizes)),
        ]
        columns = np.vstack([np.repeat(each, sizes, 1), np.concatenate([c.logprobs for c in completions])])
        advantages, copies, fresh, lengths, owners, sampled = upload(columns.astype(np.float32), self.device)
        old = scored.logprobs.detach() if batch.old is None else batch.old
        tokens = Tokens(scored.logprobs, old, sampled, batch.reference, advantages, owners.long(), lengths)
        losses = token_losses(tokens, self.config.algorithm)
        means.add("logprob_gap", (old - sampled).abs(), copies * fresh)
        for name, values in (("entropy", scored.entropy), ("clipped", losses.clipped), ("kl", losses.kl)):
            means.add(name, values, copies)
        if scored.rerouted is not None:
            means.add("rerouted", scored.rerouted, torch.ones_like(scored.rerouted, dtype=torch.float32))
        return losses.loss * copies, tokens

    def _flops(self, batch: MicroBatch) -> int:
        spec, trees = self.model.spec, batch.trees
        forward_only = (batch.old is not None) + bool(self.config.algorithm.kl)
        flops = decoder_flops(spec, trees, (2 if self.config.model.lora.rank else 3) + forward_only, 3 + forward_only)
        if self.config.model.train_vision:
            flops += 3 * tower_flops(spec, (item for tree in trees for item in tree.prompt.media))
        return flops
