"""An optimisation step, the same for every objective and every back end."""

import logging
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tapetum.learn.backends.base import Backend
from tapetum.learn.objective import Objective, Tokens
from tapetum.learn.packing import MicroBatch, inseparable
from tapetum.learn.stage import Scored, ScoringModel
from tapetum.model.base import TrainableModel
from tapetum.model.flops import decoder_flops, spared_flops, tower_flops
from tapetum.run.checkpoints import Checkpoint, checksums
from tapetum.types import Array, Minibatch, Sample
from tapetum.utils.device import upload

log = logging.getLogger("tapetum")
Logprobs = dict[int, Tensor]  # by the samples' `number`


class Learner(ABC):
    """What the loop sees: one process's learner, or all ranks' together."""

    model: TrainableModel  # whole; where ranks share the weights, only its names and shapes
    version = 0  # counts the steps that changed the weights
    whole = True  # false once an update that was cut short has changed some weights

    @abstractmethod
    def update(self, minibatches: Sequence[Minibatch], lr: float) -> dict[str, float | None]:
        """Makes an optimizer update for each minibatch, and gives the step's metrics."""

    @abstractmethod
    def logprobs(self, samples: Sequence[Sample], model: str = "policy") -> list[Array]:
        """The log-probabilities of each one's sampled tokens: by the `policy`, the `teacher` or a frozen model."""

    def gap(self, samples: Sequence[Sample]) -> float:
        """The mean absolute difference between the sampler's log-probabilities and the current weights'."""
        sampled = np.concatenate([sample.logprobs for sample in samples])
        return float(np.abs(np.concatenate(self.logprobs(samples)) - sampled).mean())

    @abstractmethod
    def value(self, parameter: Tensor) -> Tensor:
        """The whole current value of one of `model`'s parameters. Export and weight sync stream through this."""

    @abstractmethod
    def free_memory(self) -> None:
        """Hands the device memory that is only cached back to other processes."""

    @abstractmethod
    def save(self, folder: Path) -> dict[str, str]:
        """Writes everything that training has changed, and gives each file's checksum."""

    @abstractmethod
    def restore(self, checkpoint: Checkpoint) -> None: ...


class _Means:
    """Weighted means, summed on the device so that no micro-batch waits for the one before."""

    def __init__(self) -> None:
        self.sums: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, name: str, values: Tensor, weights: Tensor) -> None:
        self.sums[name].append(torch.stack([(values * weights).sum(), weights.sum()]))

    def total(self, name: str) -> list[float]:
        return torch.stack(self.sums[name]).sum(0).tolist() if self.sums[name] else [0.0, 0.0]


class Teacher(NamedTuple):
    """It has a back end of its own, and so need not be like the student, unless it is the student without LoRA."""

    backend: Backend
    model: ScoringModel


class LocalLearner(Learner):
    """Runs an objective on a back end."""

    def __init__(self, backend: Backend, objective: Objective, teacher: Teacher | None = None) -> None:
        self.backend = backend
        self.objective = objective
        self.teacher = teacher
        self.model = backend.model
        self.frozen: dict[str, ScoringModel] = {name: backend.frozen_model() for name in objective.frozen_models}
        self._names: dict[Tensor, str] = {weight: name for name, weight in self.model.named_parameters()}

    def update(self, minibatches: Sequence[Minibatch], lr: float) -> dict[str, float | None]:
        backend = self.backend
        means = _Means()
        losses, norms = [], []
        own_tokens = own_flops = 0
        with backend.updating():
            packed = [backend.pack(minibatch.samples) for minibatch in minibatches]
            later = [self._score(backend.policy, batches) if self.objective.needs_old else {} for batches in packed[1:]]
            for minibatch, batches, old in zip(minibatches, packed, [None, *later], strict=True):
                loss, batches = self._accumulate_within_memory(minibatch, batches, old, means)
                losses.append(loss)
                own_tokens += sum(len(batch) for batch in batches if any(sample.weight for sample in batch.samples))
                own_flops += sum(self._flops(batch, bool(old)) for batch in batches)  # while the device is still busy
                self.whole = False
                norms.append(backend.step(lr))
        self._begin_step(self.version + 1)
        self.whole = True

        own = np.array([own_tokens, own_flops, *map(float, losses)], np.float64)
        tokens, flops, *totals = backend.all_reduce(own if backend.reports else np.zeros_like(own)).tolist()
        applied = [(loss, norm) for loss, norm in zip(totals, norms, strict=True) if math.isfinite(norm)]
        mean_loss, mean_norm = np.mean(applied, 0).tolist() if applied else (None, None)
        names = ["entropy", *self.objective.metrics]
        if self.model.spec.experts and "logprob_gap" in names:
            names.append("rerouted")
        sums = backend.all_reduce(np.array([means.total(name) for name in names])).tolist()
        return {
            "loss": mean_loss,
            "grad_norm": mean_norm,
            **{name: total / weight if weight else None for name, (total, weight) in zip(names, sums, strict=True)},
            "skipped_updates": len(norms) - len(applied),
            "trained_tokens": int(tokens),
            "flops": flops,
        }

    def _accumulate_within_memory(
        self, minibatch: Minibatch, batches: list[MicroBatch], old: Logprobs | None, means: _Means
    ) -> tuple[Tensor, list[MicroBatch]]:
        """Where memory runs out, the update starts again with smaller micro-batches."""
        while True:
            try:
                loss = self.accumulate(batches, minibatch.denominator, old, attempt := _Means())
                for name, sums in attempt.sums.items():
                    means.sums[name] += sums
                return loss, batches
            except torch.OutOfMemoryError:
                if not self.backend.shrink():
                    raise
            log.warning("Out of memory in a micro-batch. The update starts again with smaller ones.")
            self.free_memory()
            batches = self.backend.pack(minibatch.samples)

    def accumulate(
        self, batches: list[MicroBatch], denominator: float, old: Logprobs | None = None, means: _Means | None = None
    ) -> Tensor:
        """Adds the gradient of the loss, and gives that loss. In a step's later updates, `old` is not None."""
        means = means or _Means()
        total = torch.zeros((), device=self.backend.device)
        frozen = {name: self._score(model, batches) for name, model in self.frozen.items()}

        def loss_of(batch: MicroBatch, scored: Scored) -> Tensor:
            if not batch.groups:
                return scored.logprobs.sum()  # of nothing, but its backward pass reaches every layer
            loss = self._weighted_losses(batch.samples, scored, old, frozen, means).sum() / denominator
            total.add_(loss.detach())
            return loss

        self.backend.run(self.backend.policy, batches, self.objective.temperature, loss_of)
        return total

    def _weighted_losses(
        self, samples: list[Sample], scored: Scored, old: Logprobs | None, frozen: dict[str, Logprobs], means: _Means
    ) -> Tensor:
        """A loss for each token. Also records the metrics."""
        lengths = [len(sample.logprobs) for sample in samples]
        pairs = [sum(len(sample.logprobs) for sample in pair) for pair in inseparable(samples)]

        def per_token(value: Callable[[Sample], Array | float]) -> Tensor:
            values = [np.broadcast_to(value(sample), len(sample.logprobs)) for sample in samples]
            return upload(np.concatenate(values, dtype=np.float32), self.backend.device)

        def joined(logprobs: Logprobs) -> Tensor:
            return torch.cat([logprobs[sample.number] for sample in samples])

        others = {name: joined(logprobs) for name, logprobs in frozen.items()}
        if self.teacher is not None:
            others["teacher"] = per_token(lambda sample: np.asarray(sample.teacher_logprobs))
        sampled = per_token(lambda sample: sample.logprobs)
        before = scored.logprobs.detach() if old is None else joined(old) if old else sampled
        tokens = Tokens(
            logprobs=scored.logprobs,
            entropy=scored.entropy,
            old=before,
            sampled=sampled,
            frozen=others,
            advantages=per_token(lambda sample: sample.advantages),
            owners=upload(np.repeat(np.arange(len(samples)), lengths), self.backend.device),
            pairs=upload(np.repeat(np.arange(len(pairs)), pairs), self.backend.device),
            lengths=per_token(lambda sample: len(sample.logprobs)),
        )
        copies = per_token(lambda sample: sample.copies)
        if before is not sampled:
            # After a change of weights, an episode's later tokens still read keys that the old ones wrote.
            fresh = per_token(lambda sample: sample.copies * (sample.version == self.version))
            means.add("logprob_gap", (before - sampled).abs(), fresh)
        if scored.rerouted is not None:
            means.add("rerouted", scored.rerouted, torch.ones_like(scored.rerouted, dtype=torch.float32))
        means.add("entropy", scored.entropy.detach(), copies)
        losses, metrics, shares = self.objective.token_losses(tokens)
        for name, values in metrics.items():
            means.add(name, values, copies if shares is None else shares)
        return losses * per_token(lambda sample: sample.copies * sample.weight)

    @torch.no_grad()
    def _score(self, model: ScoringModel, batches: list[MicroBatch], backend: Backend | None = None) -> Logprobs:
        """In a pipeline, only the last stage gets any."""
        found: Logprobs = {}

        def keep(batch: MicroBatch, scored: Scored) -> None:
            if samples := batch.samples:
                parts = scored.logprobs.split([len(sample.logprobs) for sample in samples])
                found.update(zip((sample.number for sample in samples), parts, strict=True))

        (backend or self.backend).run(model, batches, self.objective.temperature, keep)
        return found

    def logprobs(self, samples: Sequence[Sample], model: str = "policy") -> list[Array]:
        backend, scoring = self.backend, self.frozen.get(model, self.backend.policy)
        if model == "teacher" and self.teacher is not None:
            backend, scoring = self.teacher
        found = self._score(scoring, backend.pack(samples), backend)
        ends = list(accumulate(map(len, found.values())))
        on_host = np.split(torch.cat(list(found.values())).cpu().numpy(), ends[:-1]) if found else []
        everyones = backend.collect(dict(zip(found, on_host, strict=True)))
        return [everyones[sample.number] for sample in samples]

    def value(self, parameter: Tensor) -> Tensor:
        return self.backend.gather(self._names[parameter])

    def free_memory(self) -> None:
        torch.cuda.empty_cache()

    def save(self, folder: Path) -> dict[str, str]:
        return checksums(folder, self.backend.save(folder))

    def restore(self, checkpoint: Checkpoint) -> None:
        self.backend.restore(checkpoint)
        self._begin_step(checkpoint.state["step"])

    def _begin_step(self, step: int) -> None:
        self.version = step
        for features in filter(None, (self.backend.policy.features, self.teacher and self.teacher.model.features)):
            features.begin_step(step)

    def _flops(self, batch: MicroBatch, had_old_pass: bool) -> int:
        trees = batch.trees
        forward_only = len(self.frozen) + had_old_pass
        weight_passes = 2 if self.model.has_lora else 3
        flops = decoder_flops(self.model.spec, trees, weight_passes + forward_only, 3 + forward_only)
        flops -= (weight_passes + forward_only) * spared_flops(self.model.spec, trees)
        if self.model.trains_tower:
            flops += 3 * tower_flops(self.model.spec, (item for tree in trees for item in tree.media))
        return flops
