"""The PyTorch learner on several ranks: FSDP2, with tensor, context, expert and pipeline parallelism."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from tapetum.assembly import Assembly
from tapetum.learn.grpo import Finish, Scored
from tapetum.learn.optimizer import Optimizer, norm_of
from tapetum.learn.packing import MicroBatch
from tapetum.model.features import FeatureCache
from tapetum.parallel.fsdp import Meshes, local, shard, units
from tapetum.parallel.layout import Layout
from tapetum.parallel.memory import capacity, keeps_gathered, passing_bytes
from tapetum.parallel.pipelining import run_pipelined
from tapetum.parallel.plan import Plan
from tapetum.parallel.ranked import RankedLearner, Restore, State, Tensors
from tapetum.parallel.stage import Stage, Work
from tapetum.regions import Box


class ShardedLearner(RankedLearner):
    def __init__(self, parts: Assembly, layout: Layout, with_pixels: Restore, features: FeatureCache | None) -> None:
        super().__init__(parts, Plan(parts.skeleton(), layout, sharded=True), with_pixels)
        self.meshes = Meshes(layout, self.device)
        self._gathered = keeps_gathered(self.sharding, capacity(self.device) * (self.device.type == "cuda"))
        if self.device.type == "cuda":
            self.passing_bytes = passing_bytes(self.sharding, self.place.stage, self._gathered)
        self.stage, self.tensors = self._build(self.sharding, features, self._gathered)
        self.reference = self._reference() if self.config.algorithm.kl else None
        self._trained = {n: held for n, held in self.tensors.items() if self.sharding.parameters[n].requires_grad}
        self.optimizer = Optimizer(self._trained, self.config.optim)
        self.steps = self.optimizer.steps
        for name in self._trained:  # FSDP2 adds to a gradient that is already there
            if isinstance(weight := self.stage.model.get_parameter(name), DTensor):
                form: dict[str, Any] = {"shape": weight.shape, "stride": weight.stride()}
                weight.grad = DTensor.from_local(self.gradient(name), weight.device_mesh, weight.placements, **form)
        copies = sorted({ranks for (name, _), ranks in self.holders.items() if self._is_copied(name, ranks)})
        self._copy_groups: dict[tuple[int, ...], Any] = {ranks: dist.new_group(list(ranks)) for ranks in copies}

    def _is_copied(self, name: str, ranks: tuple[int, ...]) -> bool:
        return len(ranks) > 1 and self.sharding.parameters[name].requires_grad

    def _build(self, plan: Plan, features: FeatureCache | None, keep_gathered: bool) -> tuple[Stage, Tensors]:
        stage = Stage(plan, self.rank, self.meshes.groups, self.parts, features)
        shard(stage, plan, self.meshes, keep_gathered)
        tensors = {name: local(stage.model.get_parameter(name)) for name in stage.names}
        self.load(tensors, plan)
        return stage, tensors

    def _reference(self) -> Stage:
        """With LoRA alone, the model without its adapters is the reference."""
        settings = self.config.model
        if settings.lora.rank and not settings.train_vision:
            return self.stage
        features = None if settings.train_vision else self.stage.model.features
        return self._build(self.sharding.frozen(), features, keep_gathered=False)[0]

    def gradient(self, name: str) -> Tensor:
        grad = self._trained[name].grad
        assert grad is not None
        return grad

    def run(self, plan: list[MicroBatch], finish: Finish, reference: bool = False) -> None:
        stage = self.reference if reference else self.stage
        assert stage is not None

        def forward(batch: MicroBatch, incoming: Tensor | None) -> Tensor | None:
            out = stage(Work(batch), incoming)
            out = finish(batch, out) if isinstance(out, Scored) else out
            if self._gathered and out is not None and out.requires_grad:
                out.register_hook(lambda _: self._settle(batch is plan[-1]))
            return out

        with stage.model.without_lora() if reference else nullcontext():
            if self.layout.pipeline > 1 and plan:
                run_pipelined(stage, plan, forward, self.meshes.pipeline.get_group())
            else:
                for batch in plan:
                    if (loss := forward(batch, None)) is not None:
                        loss.backward()
        for unit in units(stage):
            unit.reshard()

    def _settle(self, now: bool) -> None:
        """Where memory allows, weights are gathered and gradients reduced once a step, not for each micro-batch."""
        root = units(self.stage)[0]
        root.set_requires_gradient_sync(now)
        root.set_reshard_after_backward(now)

    def sum_copies(self) -> None:
        """Ranks that hold the same piece each have a part of its gradient: norms, LoRA, shared heads, tied ends."""
        copied = defaultdict(list)
        for name in self._trained:
            for piece in self.sharding.pieces(name, self.rank):
                if len(ranks := self.holders[name, piece.whole]) > 1:
                    copied[ranks].append(self.gradient(name)[piece.local.within()])
        for ranks, grads in sorted(copied.items(), key=lambda pair: pair[0]):
            flat = torch.cat([grad.flatten() for grad in grads])
            dist.all_reduce(flat, group=self._copy_groups[ranks])
            for grad, total in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
                grad.copy_(total.view_as(grad))

    def step(self, lr: float) -> float:
        self.sum_copies()
        owned = [torch.zeros(1, device=self.device)]
        for name, tensor in self._trained.items():
            owned += [self.gradient(name)[p.local.within()] for p in self.pieces(name, Box.of(tensor.shape), True)]
        dist.all_reduce(square := norm_of(owned).square())
        norm = self.optimizer.step(lr, square.sqrt().item())
        if self.stage.model.features is not None:
            self.stage.model.features.weights_changed()
        return norm

    def states(self, writing: bool) -> Iterator[State]:
        for name, blocks in self.optimizer.blocks.items():
            for block in blocks:
                yield name, Box.of(block.weight.shape, block.row), {"weights": block.weight, **block.state}
