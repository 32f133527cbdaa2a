"""The back end for one device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from tapetum.config.schema import Config
from tapetum.learn.backends.base import Backend, Finish
from tapetum.learn.optimizer import Optimizer
from tapetum.learn.packing import MicroBatch, Siblings, by_prompt, image_share
from tapetum.learn.stage import BaseStage, ScoringModel, Stage, StageInput
from tapetum.memory.activations import TokenLimits
from tapetum.memory.plan import MemoryPlan
from tapetum.model.base import TrainableModel
from tapetum.model.export import write_shards
from tapetum.model.loader import ModelLoader
from tapetum.model.offload import offload
from tapetum.run.checkpoints import Checkpoint
from tapetum.types import Sample
from tapetum.utils.device import Room

_MOST_HALVINGS = 6


class SingleDeviceBackend(Backend):
    """Updates `model` in place, so an engine that reads the same tensors needs no copy."""

    def __init__(
        self,
        model: TrainableModel,
        loader: ModelLoader,
        config: Config,
        memory: MemoryPlan,
        make_stage: Callable[[Any], BaseStage],
    ) -> None:
        super().__init__(model, loader, config, memory, model.device)
        self.policy = ScoringModel(make_stage(model), model.features, config.model.routing_replay)
        self.optimizer = Optimizer(model.trained_weights(), config.optim)
        self._make_stage = make_stage
        self._halvings = 0  # of the token limits
        if memory.offloads_frozen:
            offload(model)
        if memory.frees_gradients:
            self.optimizer.release_grads()

    @contextmanager
    def updating(self) -> Iterator[None]:
        self.optimizer.restore_grads()
        yield
        if self.memory.frees_gradients:
            self.optimizer.release_grads()

    def pack(self, samples: Sequence[Sample]) -> list[MicroBatch]:
        free = Room.of(self.device).free

        def limits(groups: Sequence[Siblings]) -> TokenLimits:
            return self.memory.activations.limits(free, image_share(groups)).halved(self._halvings)

        stage = self.policy.stage
        groups = by_prompt(samples)
        batches = stage.pack(groups, limits(groups))
        if not self.model.trains_tower or not isinstance(stage, Stage):
            return batches
        # A row with more than its share of the images has to recompute more.
        own = [(batch, limits(batch.groups)) for batch in batches]
        return [MicroBatch(b.groups, most.recomputed_share(len(b)), len(b) <= most.kept_logits) for b, most in own]

    def shrink(self) -> bool:
        self.optimizer.grads.zero_()
        self._halvings += 1
        return self._halvings <= _MOST_HALVINGS

    def _run(self, stage: BaseStage, inputs: list[StageInput], finish: Finish) -> None:
        for one in inputs:
            loss = finish(one.batch, stage(one))
            if loss is not None:
                loss.backward()

    def _step(self, lr: float) -> float:
        return self.optimizer.step(lr)

    def _load_frozen_stage(self) -> BaseStage:
        return self._make_stage(self.loader.load_frozen_text(self.device))

    def gather(self, name: str) -> Tensor:
        return self.model.get_parameter(name).detach()

    def copy_weight(self, name: str, target: Tensor) -> None:
        target.copy_(self.gather(name))

    def state(self) -> Iterator[tuple[str, Tensor]]:
        yield from ((f"weights/{name}", weight) for name, weight in self.model.trained_weights().items())
        yield from ((f"optimizer/{name}", tensor) for name, tensor in self.optimizer.state())

    def save(self, folder: Path) -> list[str]:
        return [path.name for path, _ in write_shards(self.state(), folder, "tensors")]

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.fill(self.state())
