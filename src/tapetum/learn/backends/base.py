"""The back end seam."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from tapetum.config.schema import Config
from tapetum.learn.packing import MicroBatch
from tapetum.learn.stage import BaseStage, Scored, ScoringModel, StageInput
from tapetum.memory.plan import MemoryPlan
from tapetum.model.base import TrainableModel
from tapetum.model.loader import ModelLoader
from tapetum.model.lora import LoraState
from tapetum.run.checkpoints import Checkpoint
from tapetum.types import Array, Sample
from tapetum.utils.device import CAPTURE_LOCK

Finish = Callable[[MicroBatch, Scored], Tensor | None]  # gives the loss, where there is to be a backward pass


class Backend(ABC):
    """`model` is whole; where ranks share the weights, only its names and shapes."""

    policy: ScoringModel
    reports = True  # of the ranks that run one micro-batch together, only one counts its tokens and its loss

    def __init__(
        self, model: TrainableModel, loader: ModelLoader, config: Config, memory: MemoryPlan, device: torch.device
    ) -> None:
        self.model = model
        self.loader = loader
        self.config = config
        self.memory = memory
        self.device = device

    @abstractmethod
    def pack(self, samples: Sequence[Sample]) -> list[MicroBatch]:
        """This rank's micro-batches."""

    def run(self, model: ScoringModel, batches: list[MicroBatch], temperature: float, finish: Finish) -> None:
        """Score each micro-batch and hand it to `finish`. With gradients enabled, run backward from what that gives."""
        if batches:
            weights = nullcontext() if model.lora == "trained" else model.stage.model.lora_as(model.lora)
            # fla's tuner waits for the whole device, which would spoil a graph that the sampler is capturing.
            with weights, CAPTURE_LOCK if self.model.spec.delta else nullcontext():
                self._run(model.stage, [StageInput(model, batch, temperature) for batch in batches], finish)

    @abstractmethod
    def _run(self, stage: BaseStage, inputs: list[StageInput], finish: Finish) -> None: ...

    def updating(self) -> AbstractContextManager[object]:
        """Around a step's updates."""
        return nullcontext()

    def shrink(self) -> bool:
        """After running out of memory: drop the gradients, and pack less from now on. False if it cannot."""
        return False

    def step(self, lr: float) -> float:
        """Apply and clear the gradients. Gives their norm; if that is not finite, nothing is updated."""
        norm = self._step(lr)
        if self.policy.features is not None:
            self.policy.features.weights_changed()
        return norm

    @abstractmethod
    def _step(self, lr: float) -> float: ...

    def frozen_model(self, lora: LoraState = "start") -> ScoringModel:
        """The model as it is before training, so before a checkpoint is restored. It shares what stays frozen."""
        if lora == "start" and self.loader.pretrained.adapter is not None:
            self.policy.stage.model.keep_lora_start()
        stage = self.policy.stage if self.model.has_lora else self._load_frozen_stage()
        features = self.policy.features
        if features is not None and features.trained:
            features = self.loader.load_frozen_tower(self.device)  # with no cache: each image is asked for once
        return ScoringModel(stage, features, replay=False, lora=lora)

    @abstractmethod
    def _load_frozen_stage(self) -> BaseStage:
        """The language model as published, laid out as the policy is."""

    def all_reduce(self, figures: Array) -> Array:
        """Their sums over all ranks."""
        return figures

    def collect(self, found: dict[int, Array]) -> dict[int, Array]:
        """On the first rank, what all ranks have found."""
        return found

    @abstractmethod
    def gather(self, name: str) -> Tensor:
        """The whole current value of a parameter."""

    @abstractmethod
    def copy_weight(self, name: str, target: Tensor) -> None:
        """The same, written into `target`."""

    @abstractmethod
    def state(self) -> Iterator[tuple[str, Tensor]]:
        """What this rank saves of everything that training has changed."""

    @abstractmethod
    def save(self, folder: Path) -> list[str]:
        """Write `state`, and name the files."""

    @abstractmethod
    def restore(self, checkpoint: Checkpoint) -> None: ...
