"""What the engines that sample in this process share: their weights, and making way for an update."""

import asyncio
import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from tapetum.config.schema import RolloutConfig
from tapetum.memory.plan import MemoryPlan
from tapetum.model.base import TrainableModel
from tapetum.model.files.pretrained import Pretrained
from tapetum.rollout.engine import Engine, SequenceId
from tapetum.rollout.sequence import Sequence

_UPDATE_POLL_SECONDS = 0.005


class Replica(NamedTuple):
    """Says that an engine has its own copy of the weights: on another device, beside sharded ones, or for staleness."""

    copy_weight: Callable[[str, Tensor], None]  # writes the learner's weight of that name into a tensor
    overlapped_batch: int = 0  # a step's sequences, where they are sampled during updates on the learner's device


def replicate(model: TrainableModel) -> TrainableModel:
    """Frozen weights are shared, and so are a frozen tower's features."""
    shared: list[object] = [model.spec, *(weight for weight in model.parameters() if not weight.requires_grad)]
    if model.features is not None and not model.features.trained:
        shared.append(model.features)
    return copy.deepcopy(model, {id(part): part for part in shared})


class LocalEngine(Engine):
    """Without a `replica`, it reads the learner's own tensors, so an update costs no copy."""

    def __init__(
        self,
        model: TrainableModel,
        pretrained: Pretrained,
        rollout: RolloutConfig,
        plan: MemoryPlan,
        replica: Replica | None,
    ) -> None:
        self.model = model
        self.stops = pretrained.stops
        self.detokenize = pretrained.detokenize
        self.rollout = rollout
        self.plan = plan
        self.replica = replica
        self.overlapped_batch = replica.overlapped_batch if replica else 0
        self.version = 0
        self.prefill_seconds = 0.0
        self.decode_seconds = 0.0
        self.decode_steps = 0
        self._updating = threading.Lock()  # an update counts on the memory that was free at its start

    def _sequence(self, sequence: SequenceId) -> Sequence | None:
        raise NotImplementedError

    def drawn(self, sequence: SequenceId) -> list[int]:
        found = self._sequence(sequence)
        return found.ids if found is not None and found.remaining else []

    def cut(self, sequence: SequenceId) -> None:
        if (found := self._sequence(sequence)) is not None and found.remaining:
            found.limit = len(found.ids) + 1

    def refresh(self, version: int) -> None:
        self.version = version
        if self.replica is not None:
            for name, weight in self.model.trained_weights().items():
                self.replica.copy_weight(name, weight.detach())
            if (features := self.model.features) is not None:
                features.weights_changed()
                features.begin_step(version)

    @contextmanager
    def during_update(self) -> Iterator[None]:
        with self._updating:
            yield

    def _has_stragglers_only(self, sequences: int) -> bool:
        """A token costs nearly as much for a few rows as for many, and only the update's end lets more rows in."""
        return sequences < self.overlapped_batch and self._updating.locked()

    async def _let_update_go_on(self) -> None:
        await asyncio.sleep(_UPDATE_POLL_SECONDS)
