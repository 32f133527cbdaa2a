"""An optimisation step, the same for every objective and every back end."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from tapetum.learn.backends.base import Backend
from tapetum.learn.objective import Objective, Tokens
from tapetum.learn.packing import Branch, MicroBatch, PackedGroup, by_prompt, carry_old
from tapetum.learn.stage import Scored, ScoringModel
from tapetum.learn.teacher import Teacher
from tapetum.model.flops import decoder_flops, spared_flops, tower_flops
from tapetum.rollout.engine import OnIdle, nothing
from tapetum.rollout.trained import TrainedWeights
from tapetum.run.checkpoints import Checkpoint, checksums
from tapetum.types import Array, Group
from tapetum.utils.device import upload

log = logging.getLogger("tapetum")


class Learner(TrainedWeights, Protocol):
    """What the loop sees: one process's learner, or all ranks' together."""

    whole: bool  # false once an update that was cut short has changed some weights

    def update(self, groups: Sequence[Group], lr: float, on_idle: OnIdle = nothing) -> dict[str, float | None]:
        """Train on a step's groups, and give its metrics. `on_idle` is called when the device has work queued."""

    def save(self, folder: Path) -> dict[str, str]:
        """Write everything that training has changed, and give each file's checksum."""

    def restore(self, checkpoint: Checkpoint) -> None: ...


class _Means:
    """Weighted means, summed on the device so that no micro-batch waits for the one before."""

    def __init__(self) -> None:
        self._sums: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, name: str, values: Tensor, weights: Tensor) -> None:
        self._sums[name].append(torch.stack([(values * weights).sum(), weights.sum()]))

    def merge(self, other: "_Means") -> None:
        for name, sums in other._sums.items():
            self._sums[name] += sums

    def sums(self, name: str) -> list[float]:
        return torch.stack(self._sums[name]).sum(0).tolist() if name in self._sums else [0.0, 0.0]


class LocalLearner(Learner):
    """Runs an objective on a back end. A step makes `updates` optimizer updates, each on its share of the groups."""

    def __init__(self, backend: Backend, objective: Objective, updates: int, teacher: Teacher | None = None) -> None:
        self.backend = backend
        self.objective = objective
        self.updates = updates
        self.teacher = teacher
        self.model = backend.model
        self.version = 0
        self.whole = True
        self.frozen = {name: backend.frozen_model(name) for name in objective.frozen_models}
        self._names: dict[Tensor, str] = {weight: name for name, weight in self.model.named_parameters()}

    def update(self, groups: Sequence[Group], lr: float, on_idle: OnIdle = nothing) -> dict[str, float | None]:
        if self.teacher is not None:
            self.teacher.score([e for group in groups for e in group.episodes if self.objective.counts(e)])
        count = min(self.updates, len(groups))
        shares = [groups[len(groups) * part // count : len(groups) * (part + 1) // count] for part in range(count)]
        by_update = [self.micro_batches(share) for share in shares]
        for batches in by_update[1:]:
            self._prepare_later(batches)
        means = _Means()
        if not any(by_update):  # nothing to learn from, but the sampler is still checked
            self._compare(by_prompt(groups[0], [Branch.of(groups[0].episodes[0])]), means)
        losses = []
        norms = []
        own_tokens = 0
        own_flops = 0
        for share, batches in zip(shares, by_update, strict=True):
            losses.append(self._accumulate_within_memory(share, batches, means, on_idle))
            own_tokens += sum(map(len, batches))
            own_flops += sum(self._flops(batch) for batch in batches if batch.groups)  # while the device is still busy
            self.whole = False
            norms.append(self.backend.step(lr))
        self._begin_step(self.version + 1)
        self.whole = True

        own = np.array([own_tokens, own_flops, *map(float, losses)], np.float64)
        tokens, flops, *totals = self.backend.all_reduce(own if self.backend.reports else np.zeros_like(own)).tolist()
        applied = [(loss, norm) for loss, norm in zip(totals, norms, strict=True) if math.isfinite(norm)]
        loss, norm = np.mean(applied, 0).tolist() if applied else (None, None)
        names = ["logprob_gap", "entropy", *self.objective.metrics]
        if self.model.spec.experts:
            names.append("rerouted")
        return {
            "loss": loss,
            "grad_norm": norm,
            **self._resolve(means, names),
            "skipped_updates": len(norms) - len(applied),
            "trained_tokens": int(tokens),
            "flops": flops,
        }

    def micro_batches(self, groups: Sequence[Group]) -> list[MicroBatch]:
        return self.backend.pack([one for group in groups for one in by_prompt(group, self.objective.select(group))])

    def _prepare_later(self, batches: list[MicroBatch]) -> None:
        for batch in batches:
            batch.later = True
        if self.objective.needs_old:
            for batch, logprobs in self.logprobs(self.backend.policy, batches):
                batch.old = logprobs

    def _accumulate_within_memory(
        self, groups: Sequence[Group], batches: list[MicroBatch], means: _Means, on_idle: OnIdle
    ) -> Tensor:
        """Where memory runs out, the update starts again, and smaller micro-batches take the place of `batches`."""
        while True:
            try:
                loss = self.accumulate(groups, batches, attempt := _Means(), on_idle)
                means.merge(attempt)
                return loss
            except torch.OutOfMemoryError:
                if not self.backend.shrink():
                    raise
            log.warning("Out of memory in a micro-batch. The update starts again with smaller ones.")
            self.free_memory()
            smaller = self.micro_batches(groups)
            carry_old(batches, smaller)
            batches[:] = smaller

    def accumulate(
        self, groups: Sequence[Group], batches: list[MicroBatch], means: _Means | None = None, on_idle: OnIdle = nothing
    ) -> Tensor:
        """Add the gradient of the loss over `groups`, and give that loss. `batches` hold the part that is run."""
        objective = self.objective
        means = means or _Means()
        denominator = self._denominator(groups)
        total = torch.zeros((), device=self.backend.device)

        def loss_of(batch: MicroBatch, scored: Scored) -> Tensor:
            if batch is batches[: max(2, len(batches) // 3)][-1]:  # by then, the host is well ahead
                on_idle()
            if not batch.groups:
                return scored.logprobs.sum()  # of nothing, but its backward pass reaches every layer
            tokens, copies = self._tokens(batch, scored, means)
            losses, metrics = objective.token_losses(tokens)
            for name, values in metrics.items():
                means.add(name, values, copies)
            losses = losses * copies
            if objective.averaging == "sequence":
                whole = [branch.whole_length or branch.episode.length for branch in batch.branches]
                losses = losses / upload(np.array(whole, np.float32), losses.device)[tokens.owners]
            loss = losses.sum() / denominator
            total.add_(loss.detach())
            return loss

        for name, model in self.frozen.items():
            for batch, logprobs in self.logprobs(model, batches):
                batch.frozen[name] = logprobs
        self.backend.run(self.backend.policy, batches, objective.temperature, loss_of)
        return total

    @torch.no_grad()
    def logprobs(self, model: ScoringModel, batches: list[MicroBatch]) -> list[tuple[MicroBatch, Tensor]]:
        """In a pipeline, only the last stage gets any."""
        found: list[tuple[MicroBatch, Tensor]] = []

        def keep(batch: MicroBatch, scored: Scored) -> None:
            found.append((batch, scored.logprobs))

        self.backend.run(model, batches, self.objective.temperature, keep)
        return found

    def gap(self, groups: Sequence[Group]) -> float:
        means = _Means()
        self._compare([one for g in groups for one in by_prompt(g, list(map(Branch.of, g.episodes)))], means)
        return self._resolve(means, ["gap_at_any_version"])["gap_at_any_version"] or 0.0

    def value(self, parameter: Tensor) -> Tensor:
        return self.backend.gather(self._names[parameter])

    def free_memory(self) -> None:
        if self.backend.device.type == "cuda":
            torch.cuda.empty_cache()

    def save(self, folder: Path) -> dict[str, str]:
        return checksums(folder, self.backend.save(folder))

    def restore(self, checkpoint: Checkpoint) -> None:
        self.backend.restore(checkpoint)
        self._begin_step(checkpoint.state["step"])

    def _begin_step(self, step: int) -> None:
        self.version = step
        if (features := self.backend.policy.features) is not None:
            features.begin_step(step)

    def _denominator(self, groups: Sequence[Group]) -> int:
        """Episodes that are not run, such as a tied group's, count too."""
        objective = self.objective
        lengths = [episode.length for group in groups for episode in group.episodes if objective.counts(episode)]
        if objective.averaging == "sequence":
            return len(lengths)
        if objective.averaging == "constant":
            return len(lengths) * objective.constant_length
        return sum(lengths)

    @torch.no_grad()
    def _compare(self, groups: list[PackedGroup], means: _Means) -> None:
        """Measure without training. No update has moved these tokens, so the objective's own metrics are 0."""

        def record(batch: MicroBatch, scored: Scored) -> None:
            if batch.groups:
                tokens, copies = self._tokens(batch, scored, means)
                means.add("gap_at_any_version", (tokens.old - tokens.sampled).abs(), copies)
                for name in self.objective.metrics:
                    means.add(name, torch.zeros_like(copies), copies)

        self.backend.run(self.backend.policy, self.backend.pack(groups), self.objective.temperature, record)

    def _tokens(self, batch: MicroBatch, scored: Scored, means: _Means) -> tuple[Tokens, Tensor]:
        """An objective's input, and how many copies each token stands for. Records the metrics of every objective."""
        episodes = batch.episodes
        lengths = np.array([episode.length for episode in episodes])

        def on_device(values: Array) -> Tensor:
            return upload(values.astype(np.float32), self.backend.device)

        frozen = dict(batch.frozen)
        if taught := [branch.teacher_logprobs for branch in batch.branches if branch.teacher_logprobs is not None]:
            frozen["teacher"] = on_device(np.concatenate(taught))
        sampled = on_device(np.concatenate([episode.logprobs for episode in episodes]))
        own_old = batch.old if batch.later else scored.logprobs.detach()
        tokens = Tokens(
            logprobs=scored.logprobs,
            entropy=scored.entropy,
            old=sampled if own_old is None else own_old,
            sampled=sampled,
            frozen=frozen,
            advantages=on_device(np.concatenate([branch.advantages for branch in batch.branches])),
            owners=upload(np.repeat(np.arange(len(episodes)), lengths), self.backend.device),
            lengths=on_device(np.repeat(lengths, lengths)),
        )
        copies = on_device(np.repeat([branch.copies for branch in batch.branches], lengths))
        # After a change of weights, an episode's later tokens still read keys that the old ones wrote.
        fresh = on_device(np.repeat([episode.version == self.version for episode in episodes], lengths))
        if own_old is not None:
            means.add("logprob_gap", (own_old - sampled).abs(), copies * fresh)
        means.add("entropy", scored.entropy.detach(), copies)
        if scored.rerouted is not None:
            means.add("rerouted", scored.rerouted, torch.ones_like(scored.rerouted, dtype=torch.float32))
        return tokens, copies

    def _resolve(self, means: _Means, names: list[str]) -> dict[str, float | None]:
        sums = self.backend.all_reduce(np.array([means.sums(name) for name in names])).tolist()
        return {name: total / weight if weight else None for name, (total, weight) in zip(names, sums, strict=True)}

    def _flops(self, batch: MicroBatch) -> int:
        trees = batch.trees
        forward_only = len(self.frozen) if batch.old is None else len(self.frozen) + 1
        weight_passes = 2 if self.model.has_lora else 3
        flops = decoder_flops(self.model.spec, trees, weight_passes + forward_only, 3 + forward_only)
        flops -= (weight_passes + forward_only) * spared_flops(self.model.spec, trees)
        if self.model.trains_tower:
            flops += 3 * tower_flops(self.model.spec, (item for tree in trees for item in tree.media))
        return flops
