"""The PyTorch back end on several ranks: FSDP2, with tensor, context, expert and pipeline parallelism."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from tapetum.config.schema import Config
from tapetum.learn.backends.base import Finish
from tapetum.learn.backends.distributed import Courier, DistributedBackend, State, Tensors
from tapetum.learn.backends.pipeline import run_pipelined
from tapetum.learn.optimizer import Optimizer, norm_of
from tapetum.learn.stage import BaseStage, Scored, Stage, StageInput
from tapetum.memory.plan import MemoryPlan
from tapetum.model.base import TrainableModel
from tapetum.model.loader import ModelLoader
from tapetum.model.vision.features import FeatureCache
from tapetum.parallel.fsdp import Meshes, local, shard, units
from tapetum.parallel.layout import Layout
from tapetum.parallel.partition import local_names
from tapetum.parallel.sharding import ShardingPlan, plan_for
from tapetum.parallel.world import TIMEOUT
from tapetum.utils.regions import Box


class FsdpBackend(DistributedBackend):
    def __init__(
        self,
        layout: Layout,
        loader: ModelLoader,
        config: Config,
        memory: MemoryPlan,
        device: torch.device,
        courier: Courier,
        frozen_tower: FeatureCache | None,
    ) -> None:
        super().__init__(
            plan_for(self._skeleton(loader), layout, sharded=True), loader, config, memory, device, courier
        )
        self.meshes = Meshes(layout, device)
        self._gathered = memory.keeps_gathered
        if device.type == "cuda":
            self.gathered_bytes = self.plan.gathered_bytes(self.place.stage, self._gathered)
        self.stage, self.tensors = self._build(self.plan, self._gathered)
        self.policy = self._policy(self.stage, frozen_tower)
        self._trained = {n: held for n, held in self.tensors.items() if self.plan.parameters[n].requires_grad}
        self.optimizer = Optimizer(self._trained, self.config.optim)
        self.steps = self.optimizer.steps
        for name in self._trained:  # FSDP2 adds to a gradient that is already there
            if isinstance(weight := self.stage.model.get_parameter(name), DTensor):
                form: dict[str, Any] = {"shape": weight.shape, "stride": weight.stride()}
                weight.grad = DTensor.from_local(self.gradient(name), weight.device_mesh, weight.placements, **form)
        copies = sorted({ranks for (name, _), ranks in self.holders.items() if self._is_copied(name, ranks)})
        self._copy_groups: dict[tuple[int, ...], Any] = {
            ranks: dist.new_group(list(ranks), TIMEOUT) for ranks in copies
        }

    def _skeleton(self, loader: ModelLoader) -> TrainableModel:
        return loader.skeleton()

    def _is_copied(self, name: str, ranks: tuple[int, ...]) -> bool:
        return len(ranks) > 1 and self.plan.parameters[name].requires_grad

    def _build(self, plan: ShardingPlan, keep_gathered: bool) -> tuple[BaseStage, Tensors]:
        stage = self._empty_stage(plan, self.meshes.split)
        names = local_names(plan, self.place.stage)
        shard(stage, stage.model, names, plan, self.meshes, keep_gathered)
        tensors = {name: local(stage.model.get_parameter(name)) for name in names}
        self.load(tensors, plan)
        return stage, tensors

    def _load_frozen_stage(self) -> BaseStage:
        return self._build(self.plan.frozen(), keep_gathered=False)[0]

    def gradient(self, name: str) -> Tensor:
        grad = self._trained[name].grad
        assert grad is not None
        return grad

    def _run(self, stage: BaseStage, inputs: list[StageInput], finish: Finish) -> None:
        def forward(one: StageInput, incoming: Tensor | None) -> Tensor | None:
            out = stage(one, incoming)
            out = finish(one.batch, out) if isinstance(out, Scored) else out
            if self._gathered and out is not None and out.requires_grad:
                out.register_hook(lambda _: self._set_sync(one is inputs[-1]))
            return out

        if self.layout.pipeline > 1:
            assert isinstance(stage, Stage)
            run_pipelined(stage, inputs, forward, self.meshes.pipeline.get_group())
        else:
            for one in inputs:
                if (loss := forward(one, None)) is not None:
                    loss.backward()
        for unit in units(stage):
            unit.reshard()

    def _set_sync(self, now: bool) -> None:
        """Where memory allows, weights are gathered and gradients reduced once a step, not for each micro-batch."""
        root = units(self.stage)[0]
        root.set_requires_gradient_sync(now)
        root.set_reshard_after_backward(now)

    def sum_copies(self) -> None:
        """Ranks that hold the same piece each have a part of its gradient: norms, LoRA, shared heads, tied ends."""
        copied = defaultdict(list)
        for name in self._trained:
            for piece in self.plan.pieces(name, self.rank):
                if len(ranks := self.holders[name, piece.whole]) > 1:
                    copied[ranks].append(self.gradient(name)[piece.local.within()])
        for ranks, grads in sorted(copied.items(), key=lambda pair: pair[0]):
            flat = torch.cat([grad.flatten() for grad in grads])
            dist.all_reduce(flat, group=self._copy_groups[ranks])
            for grad, total in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
                grad.copy_(total.view_as(grad))

    def _step(self, lr: float) -> float:
        self.sum_copies()
        owned = [torch.zeros(1, device=self.device)]
        for name, tensor in self._trained.items():
            owned += [self.gradient(name)[p.local.within()] for p in self.pieces(name, Box.of(tensor.shape), True)]
        dist.all_reduce(square := norm_of(owned).square())
        return self.optimizer.step(lr, square.sqrt().item())

    def states(self, writing: bool) -> Iterator[State]:
        for name, blocks in self.optimizer.blocks.items():
            for block in blocks:
                yield name, Box.of(block.weight.shape, block.row), {"weights": block.weight, **block.state}
