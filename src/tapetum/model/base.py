"""What the learner needs of a model, whether our decoder or transformers runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tapetum.model.architecture.spec import Spec
from tapetum.model.files.source import Source
from tapetum.model.lora import Lora, LoraState
from tapetum.model.names import Entry, Value
from tapetum.model.vision.features import FeatureCache

Tensors = Iterator[tuple[str, Tensor]]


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

    @abstractmethod
    def name_table(self) -> dict[str, Entry]: ...

    @abstractmethod
    def published_tensors(self, source: Source, value: Value | None, carried: bool = True) -> Tensors:
        """Yields each tensor as it is published, with LoRA merged. With no `value`, they are all the source's.

        The `carried` ones are those that the model does not hold, such as a draft head.
        """

    @abstractmethod
    def trained_tensors(self, source: Source, value: Value) -> Tensors:
        """Yields those of them that training changes."""

    @abstractmethod
    def module_tensors(self, module: str, source: Source, value: Value) -> dict[str, Tensor]:
        """All that PEFT saves of one module."""

    @property
    def recompute_dtype(self) -> torch.dtype:
        """The widest in which a recomputed layer keeps its input."""
        return torch.float32

    @property
    def offloadable_tower(self) -> nn.Module | None:
        """A frozen tower whose blocks can wait on the host."""
        return None

    @property
    def offloadable_embedding(self) -> Tensor | None:
        """A frozen table of which only a few rows are read at a time."""
        return None

    def stored_buffers(self) -> dict[str, Tensor]:
        """The tower's buffers that its checkpoint holds."""
        return {}

    @property
    def has_lora(self) -> bool:
        return any(isinstance(module, Lora) for module in self.modules())

    def trained_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def _adapters(self) -> list[Lora]:
        return [module for module in self.modules() if isinstance(module, Lora)]

    def keep_lora_start(self) -> None:
        """For an adapter that was trained before. Only the first call counts."""
        for adapter in self._adapters():
            adapter.start = adapter.start or (adapter.down.detach().clone(), adapter.up.detach().clone())

    @contextmanager
    def lora_as(self, state: LoraState) -> Iterator[None]:
        adapters = self._adapters()
        for adapter in adapters:
            adapter.state = state
        try:
            yield
        finally:
            for adapter in adapters:
                adapter.state = "trained"
