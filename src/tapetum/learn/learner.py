"""The PyTorch learner."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tapetum.config import Config
from tapetum.device import spare_memory, upload
from tapetum.learn.advantages import counts_in_loss
from tapetum.learn.budget import choose_budget
from tapetum.learn.losses import Tokens, token_losses
from tapetum.learn.optimizer import Optimizer
from tapetum.learn.packing import Bough, MicroBatch, merge_copies, pack
from tapetum.model.decoder import Model
from tapetum.model.flops import decoder_flops, tower_flops
from tapetum.model.trees import TreeRow
from tapetum.types import Group


class Scored(NamedTuple):
    logprobs: Tensor  # of the completions' tokens, end to end
    entropy: Tensor
    rerouted: Tensor | None  # for each token and expert layer: would the router now choose other experts?


def score_batch(
    model: Model, batch: MicroBatch, temperature: float, replay: bool = True, recompute: bool = False
) -> Scored:
    row, device = TreeRow(batch.trees, model.rotary, model.device), model.device
    sampled = None if (routes := batch.routes) is None else upload(routes, device)
    hidden, preferred = model(row, sampled if replay else None, recompute)
    targets = upload(np.concatenate([branch.completion.ids for branch in batch.branches]), device)
    logprobs, entropy = model.head(hidden.index_select(0, upload(row.forest.paths, device)), targets, temperature)
    rerouted = None if sampled is None else (preferred[..., None] != sampled[..., None, :]).all(-1).any(-1)
    return Scored(logprobs, entropy, rerouted)


class _Means:
    """Weighted means, summed on the device so that no micro-batch waits for the one before."""

    def __init__(self) -> None:
        self._sums: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, name: str, values: Tensor, weights: Tensor) -> None:
        self._sums[name].append(torch.stack([(values * weights).sum(), weights.sum()]))

    def get(self, name: str) -> float | None:
        total, weight = torch.stack(self._sums[name]).sum(0).tolist() if name in self._sums else (0, 0)
        return total / weight if weight else None


class TorchLearner:
    """`reference` gives the KL term. With LoRA it shares the model's layers, and runs without their adapters."""

    def __init__(self, model: Model, config: Config, reference: Model | None) -> None:
        self.model, self.config, self.reference = model, config, reference
        self.optimizer = Optimizer(model.trained_weights(), config.optim)
        self.version = 0

    def update(self, groups: Sequence[Group], lr: float) -> dict[str, float | None]:
        count, means = min(self.config.algorithm.updates, len(groups)), _Means()
        shares = [groups[len(groups) * part // count : len(groups) * (part + 1) // count] for part in range(count)]
        plans = [self.plan(share) for share in shares]
        with torch.no_grad():
            for batch in (batch for plan in plans[1:] for batch in plan):
                batch.old = self._score(self.model, batch).logprobs
            if not any(plans):  # nothing to learn from, but the sampler is still checked
                probe = MicroBatch([Bough(groups[0], merge_copies(groups[0].completions[:1]))])
                self._losses(probe, self._score(self.model, probe), means)
        losses, norms = [], []
        for share, plan in zip(shares, plans, strict=True):
            losses.append(self.accumulate(share, plan, means))
            norms.append(self.optimizer.step(lr))
            if self.model.features is not None:
                self.model.features.weights_changed()
        self.version += 1
        applied = [(float(loss), norm) for loss, norm in zip(losses, norms, strict=True) if math.isfinite(norm)]
        loss, norm = np.mean(applied, 0).tolist() if applied else (None, None)
        batches = [batch for plan in plans for batch in plan]
        names = [
            "logprob_gap",
            "entropy",
            "clipped",
            *["kl"] * bool(self.reference),
            *["rerouted"] * bool(self.model.spec.experts),
        ]
        return {
            "loss": loss,
            "grad_norm": norm,
            **{name: means.get(name) for name in names},
            "skipped_updates": len(norms) - len(applied),
            "trained_tokens": sum(map(len, batches)),
            "flops": sum(map(self._flops, batches)),
        }

    def plan(self, groups: Sequence[Group]) -> list[MicroBatch]:
        """A completion without advantage has no gradient, unless there is a KL term, and is not run."""
        algorithm, boughs = self.config.algorithm, []
        for group in groups:
            useful = [c for c in group.completions if counts_in_loss(c, algorithm) and (c.advantage or algorithm.kl)]
            if useful:
                boughs.append(Bough(group, merge_copies(useful)))
        budget = choose_budget(self.model, spare_memory(self.model.device), self.config.optim)
        batches = pack(boughs, budget.target, budget.limit)
        for batch in batches:
            batch.recompute = len(batch) > budget.kept
        return batches

    def accumulate(self, groups: Sequence[Group], plan: list[MicroBatch], means: _Means | None = None) -> Tensor:
        """Add the gradient of the loss over `groups`, and give that loss. Tied groups count in its denominator."""
        algorithm = self.config.algorithm
        lengths = [len(c.ids) for group in groups for c in group.completions if counts_in_loss(c, algorithm)]
        total = torch.zeros((), device=self.model.device)
        for batch in plan:
            reference = self._reference_logprobs(batch)
            scored = self._score(self.model, batch, batch.recompute)
            losses, tokens = self._losses(batch, scored, means or _Means(), reference)
            if algorithm.averaging == "sequence":
                loss = (losses / tokens.lengths).sum() / len(lengths)
            else:
                constant = algorithm.averaging == "constant"
                loss = losses.sum() / (len(lengths) * self.config.rollout.max_new_tokens if constant else sum(lengths))
            loss.backward()
            total += loss.detach()
        return total

    def _score(self, model: Model, batch: MicroBatch, recompute: bool = False) -> Scored:
        return score_batch(model, batch, self.config.rollout.temperature, self.config.model.routing_replay, recompute)

    @torch.no_grad()
    def _reference_logprobs(self, batch: MicroBatch) -> Tensor | None:
        if self.reference is None:
            return None
        with self.reference.without_lora():
            return self._score(self.reference, batch).logprobs

    def _losses(
        self, batch: MicroBatch, scored: Scored, means: _Means, reference: Tensor | None = None
    ) -> tuple[Tensor, Tokens]:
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
        advantages, copies, fresh, lengths, owners, sampled = upload(columns.astype(np.float32), self.model.device)
        old = scored.logprobs.detach() if batch.old is None else batch.old
        tokens = Tokens(scored.logprobs, old, sampled, reference, advantages, owners.long(), lengths)
        losses = token_losses(tokens, self.config.algorithm)
        means.add("logprob_gap", (old - sampled).abs(), copies * fresh)
        for name, values in (("entropy", scored.entropy), ("clipped", losses.clipped), ("kl", losses.kl)):
            means.add(name, values, copies)
        if scored.rerouted is not None:
            means.add("rerouted", scored.rerouted, torch.ones_like(scored.rerouted, dtype=torch.float32))
        return losses.loss * copies, tokens

    def _flops(self, batch: MicroBatch) -> int:
        spec, trees = self.model.spec, batch.trees
        forward_only = (batch.old is not None) + (self.reference is not None)
        flops = decoder_flops(spec, trees, (2 if self.config.model.lora.rank else 3) + forward_only, 3 + forward_only)
        if self.config.model.train_vision:
            flops += 3 * tower_flops(spec, (item for tree in trees for item in tree.prompt.media))
        return flops

    def state(self) -> Iterator[tuple[str, Tensor]]:
        yield from ((f"weights/{name}", weight) for name, weight in self.model.trained_weights().items())
        yield from ((f"optimizer/{name}", tensor) for name, tensor in self.optimizer.state())

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state():
            tensor.detach().copy_(tensors[name])


def restore_weights(model: Model, tensors: Mapping[str, Tensor]) -> None:
    for name, weight in model.trained_weights().items():
        weight.detach().copy_(tensors[f"weights/{name}"])
