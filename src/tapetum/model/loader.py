"""Building a pretrained model as the `model` settings ask."""

from abc import ABC, abstractmethod
from typing import TypeVar

import torch

from tapetum.errors import UserError
from tapetum.model.base import TrainableModel
from tapetum.model.files.pretrained import Pretrained
from tapetum.model.names import Value
from tapetum.model.vision.features import FeatureCache
from tapetum.model.vision.towers import OpaqueTower, Tower

AnyModel = TypeVar("AnyModel", bound=TrainableModel)


class ModelLoader(ABC):
    """Loads a model in the settings' dtype, with or without its tower, with LoRA. Nothing of a `frozen` one is trained.

    `feature_bytes` is what the cache of the tower's features may hold.
    """

    def __init__(self, pretrained: Pretrained, seed: int, frozen: bool = False) -> None:
        self.pretrained = pretrained
        self.spec = pretrained.spec
        self.settings = pretrained.settings
        self.dtype = pretrained.dtype
        self.seed = seed
        self.frozen = frozen
        if self.settings.train_vision and not self.spec.family.tower:
            raise UserError(f"model.train_vision: {pretrained.name} has no vision tower")

    @abstractmethod
    def load(self, device: torch.device, feature_bytes: int = 0) -> TrainableModel: ...

    @abstractmethod
    def load_frozen_text(self, device: torch.device) -> TrainableModel:
        """Loads the language model as published, alone where it can be."""

    @abstractmethod
    def load_frozen_tower(self, device: torch.device, feature_bytes: int = 0) -> FeatureCache | None:
        """Loads the tower alone, as published, if this model uses one."""

    @abstractmethod
    def skeleton(self, from_config: bool = False) -> TrainableModel:
        """Builds the model's names and shapes, without memory. `from_config`, the weight files are not needed."""

    def for_export(self) -> tuple[TrainableModel, Value]:
        """A model on the host, and a function that gives each of its parameters as it is before training."""
        return self.load(torch.device("cpu")), torch.Tensor.detach

    def _set_trained(self, model: AnyModel, tower: Tower | None) -> AnyModel:
        if tower is not None:
            tower.requires_grad_(self.settings.train_vision)
        if isinstance(tower, OpaqueTower) and self.settings.lora.enabled:  # PEFT saves modules, and no bare weight
            for weight in tower.encoder.parameters(recurse=False):
                weight.requires_grad_(False)
        return model.requires_grad_(False) if self.frozen else model
