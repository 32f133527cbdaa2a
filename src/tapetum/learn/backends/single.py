"""The back end for one device."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from tapetum.config.schema import Config
from tapetum.learn.backends.base import Backend, Finish
from tapetum.learn.budget import Budget, choose_budget
from tapetum.learn.optimizer import Optimizer
from tapetum.learn.packing import MicroBatch, PackedGroup, image_share, pack
from tapetum.learn.plain import PlainStage, pack_padded
from tapetum.learn.stage import BaseStage, ScoringModel, Stage, StageInput
from tapetum.model.base import TrainableModel
from tapetum.model.decoder import Model
from tapetum.model.export import write_shards
from tapetum.model.load import ModelLoader
from tapetum.model.plain import PlainModel
from tapetum.run.checkpoints import Checkpoint
from tapetum.utils.device import spare_memory

_MOST_HALVINGS = 6


def _whole_stage(model: TrainableModel) -> BaseStage:
    if isinstance(model, PlainModel):
        return PlainStage(model)
    assert isinstance(model, Model)
    return Stage(model)


class SingleDeviceBackend(Backend):
    """Updates `model` in place, so an engine that reads the same tensors needs no copy."""

    def __init__(self, model: TrainableModel, loader: ModelLoader, config: Config) -> None:
        super().__init__(model, loader, config, model.device)
        self.policy = ScoringModel(_whole_stage(model), model.features, config.model.routing_replay, lora=True)
        self.optimizer = Optimizer(model.trained_weights(), config.optim)
        self._halvings = 0  # of the budget

    def pack(self, groups: list[PackedGroup]) -> list[MicroBatch]:
        spare = spare_memory(self.device)
        if isinstance(self.model, PlainModel):
            return pack_padded(groups, self._budget(spare, 1.0), self.model.shares_prompts)
        budget = self._budget(spare, image_share(groups))
        batches = pack(groups, budget.target, budget.limit)
        trains_tower = self.model.trains_tower
        for batch in batches:
            tokens = len(batch)
            own = self._budget(spare, image_share(batch.groups)) if trains_tower else budget
            batch.recompute = tokens > own.kept
            batch.kept_share = own.kept_share(tokens)
            batch.roomy = tokens <= own.roomy
        return batches

    def _budget(self, spare: int, images: float) -> Budget:
        return choose_budget(self.model.spec, self.config, self.device, spare, images=images).halved(self._halvings)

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
        return _whole_stage(self.loader.load_frozen_text(self.device))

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
