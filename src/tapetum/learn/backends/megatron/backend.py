"""The Megatron back end: its process groups, pipeline schedules, gradient buffers and distributed optimizer."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from tapetum.config.schema import Config
from tapetum.learn.backends.base import Finish
from tapetum.learn.backends.distributed import Courier, DistributedBackend, State
from tapetum.learn.backends.megatron.model import Chunk, transformer_config
from tapetum.learn.optimizer import clipping
from tapetum.learn.stage import BaseStage, Stage, StageInput
from tapetum.memory.plan import MemoryPlan
from tapetum.model.loader import ModelLoader
from tapetum.model.vision.features import FeatureCache
from tapetum.parallel.collectives import TokenSplit
from tapetum.parallel.layout import Layout
from tapetum.parallel.partition import local_names
from tapetum.parallel.sharding import ShardingPlan
from tapetum.parallel.world import TIMEOUT
from tapetum.run.checkpoints import Checkpoint
from tapetum.utils.regions import Box

_KINDS = {"weights": "param", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}  # ours -> Megatron's


def _start_groups(layout: Layout) -> TokenSplit:
    """Megatron's default order of ranks is our layout's."""
    parallel_state.destroy_model_parallel()  # of an earlier run in this process
    parallel_state.initialize_model_parallel(
        layout.tensor,
        layout.pipeline,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=TIMEOUT.seconds // 60,
    )
    return TokenSplit(
        parallel_state.get_tensor_and_context_parallel_group() if layout.degree > 1 else None,
        parallel_state.get_context_parallel_group() if layout.context > 1 else None,
    )


class MegatronBackend(DistributedBackend):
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
            ShardingPlan(loader.skeleton(), layout, sharded=False), loader, config, memory, device, courier
        )
        self.split = _start_groups(layout)
        self.settings = transformer_config(self.plan, device)
        self.chunk = self._build(self.plan)
        self.policy = self._policy(self.chunk.stage, frozen_tower)
        self.tensors = self.chunk.weights
        self.steps = torch.zeros((), dtype=torch.int64)
        buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        trained = [weight for weight in self.chunk.parameters() if weight.requires_grad]
        sizes = (
            parallel_state.get_data_parallel_world_size(with_context_parallel=True),
            layout.stage_ranks // layout.expert,
        )
        places = DistributedOptimizer.compute_full_param_layout(
            trained, None, sizes[0], buffers, expert_data_parallel_world_size=sizes[1]
        )
        self.wrapped = DistributedDataParallel(self.settings, buffers, self.chunk, full_param_layout=places)
        self._modules: dict[Stage, Any] = {self.chunk.stage: self.wrapped}  # what Megatron's schedules run
        self.optimizer = self._optimizer()
        self._sharers = [part for part in self.optimizer.chained_optimizers if not part.is_stub_optimizer]
        for part in self._sharers:
            part.init_state_fn(part.optimizer, part.config)
        self._tell_steps()

    def _build(self, plan: ShardingPlan) -> Chunk:
        chunk = Chunk(self._empty_stage(plan, self.split), local_names(plan, self.place.stage), plan, self.settings)
        self.load(chunk.weights, plan)
        return chunk

    def _load_frozen_stage(self) -> Stage:
        chunk = self._build(self.plan.frozen())
        self._modules[chunk.stage] = chunk
        return chunk.stage

    def _optimizer(self) -> Any:
        optim = self.config.optim
        config = OptimizerConfig(
            lr=optim.lr,
            adam_beta1=optim.betas[0],
            adam_beta2=optim.betas[1],
            adam_eps=optim.eps,
            weight_decay=optim.weight_decay,
            bf16=self.settings.bf16,
            params_dtype=self.settings.params_dtype,
            use_distributed_optimizer=True,
        )
        # Without overrides, weight decay applies to every weight, as in the PyTorch back end.
        return get_megatron_optimizer(config, [self.wrapped], config_overrides={})

    def _tell_steps(self) -> None:
        """torch's AdamW counts steps by weight, and Transformer Engine's by group."""
        for adam in (part.optimizer for part in self._sharers):
            for group in adam.param_groups:
                if isinstance(adam, torch.optim.AdamW):
                    group["fused"] = True
                    for weight in group["params"]:
                        adam.state[weight]["step"] = self.steps.to(self.device, torch.float32)
                else:
                    group["step"] = int(self.steps)

    def _run(self, stage: BaseStage, inputs: list[StageInput], finish: Finish) -> None:
        assert isinstance(stage, Stage)
        no_tokens = torch.zeros((), dtype=torch.int, device=self.device)
        training = torch.is_grad_enabled()
        get_forward_backward_func()(
            forward_step_func=lambda batches, chunk: (chunk(batches, finish), lambda loss: (loss, no_tokens, {})),
            data_iterator=iter(inputs),
            model=self._modules[stage],
            num_microbatches=len(inputs),
            seq_length=0,  # stages tell each other their shapes
            micro_batch_size=1,
            forward_only=not training,
        )

    def _step(self, lr: float) -> float:
        """The optimizer's own `step` would apply a gradient that is not finite."""
        finalize_model_grads([self.wrapped])
        self.optimizer.prepare_grads()
        if math.isfinite(norm := float(self.optimizer.get_grad_norm())):
            if (scale := clipping(norm, self.config.optim)) < 1:
                for weight in (weight for part in self._sharers for weight in part.get_parameters()):
                    weight.grad.mul_(scale)
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step_with_ready_grads()
            self.steps += 1
        self.wrapped.zero_grad_buffer()
        self.optimizer.zero_grad()
        return norm

    def states(self, writing: bool) -> Iterator[State]:
        """The optimizer gives each data-parallel rank a stretch of one flat buffer. Here a weight's is put together."""
        for name, weight in self.chunk.weights.items():
            if not weight.requires_grad:
                continue
            whole = torch.zeros(len(_KINDS), weight.numel(), device=self.device)
            own = list[tuple[Tensor, Tensor]]()
            for part in (part for part in self._sharers if weight in part.model_param_gbuf_map):
                stretch = part._get_model_param_range_map(weight)["param"]
                state = part._get_main_param_and_optimizer_states(weight)
                own += zip(whole[:, stretch.start : stretch.end], map(state.get, _KINDS.values()), strict=True)
            if not writing:
                for place, values in own:
                    place.copy_(values.detach())
                dist.all_reduce(whole, group=self._sharing(name))
            yield name, Box.of(weight.shape), dict(zip(_KINDS, whole.view(-1, *weight.shape), strict=True))
            if writing:
                weight.copy_(whole[0].view_as(weight))
                for place, values in own:
                    values.copy_(place)

    def _sharing(self, name: str) -> Any:
        if self.plan.units[name] == "experts":
            return parallel_state.get_expert_data_parallel_group()
        return parallel_state.get_data_parallel_group(with_context_parallel=True)

    def restore(self, checkpoint: Checkpoint) -> None:
        super().restore(checkpoint)
        self._tell_steps()
