"""What the learner needs of a model, whether our decoder or transformers runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tapetum.model.features import FeatureCache
from tapetum.model.layers import Lora
from tapetum.model.spec import Spec


class TrainableModel(nn.Module, ABC):
    def __init__(self, spec: Spec, dtype: torch.dtype, tied: bool) -> None:
        super().__init__()
        self.spec = spec
        self.dtype = dtype
        self.tied = tied
        self.features: FeatureCache | None = None

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    @abstractmethod
    def trains_tower(self) -> bool: ...

    @property
    def has_lora(self) -> bool:
        return any(isinstance(module, Lora) for module in self.modules())

    def trained_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def _adapters(self) -> list[Lora]:
        return [module for module in self.modules() if isinstance(module, Lora)]

    def keep_lora_start(self) -> None:
        """For an adapter that was trained before."""
        for adapter in self._adapters():
            adapter.start = adapter.down.detach().clone(), adapter.up.detach().clone()

    @contextmanager
    def lora_at_start(self) -> Iterator[None]:
        adapters = self._adapters()
        for adapter in adapters:
            adapter.at_start = True
        try:
            yield
        finally:
            for adapter in adapters:
                adapter.at_start = False
