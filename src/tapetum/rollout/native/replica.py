"""An engine on its own copy of the weights: on another device, beside sharded ones, or during an update."""

import copy
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from tapetum.model.base import TrainableModel
from tapetum.rollout.engine import Engine, OnIdle, Request, SequenceId, Turn, nothing
from tapetum.types import Segment
from tapetum.utils.device import selected


def replicate(model: TrainableModel) -> TrainableModel:
    """Frozen weights are shared, and so are a frozen tower's features."""
    shared: list[object] = [model.spec, *(weight for weight in model.parameters() if not weight.requires_grad)]
    if model.features is not None and not model.features.trained:
        shared.append(model.features)
    return copy.deepcopy(model, {id(part): part for part in shared})


class ReplicaEngine(Engine):
    """An engine whose weights are copies. `copy_weight` writes the learner's weight of some name into a tensor.

    If `buffered`, new weights wait in a third copy until the engine is between two steps, so that neither side waits.
    Otherwise `refresh` waits for that moment, which costs nothing where the two share a device.
    With fewer than `full_batch` turns under way, it lets an update go first. A token costs nearly as much for a few
    stragglers as for many rows, and only the update's end lets more rows in.
    """

    def __init__(
        self,
        replica: TrainableModel,
        copy_weight: Callable[[str, Tensor], None],
        make_engine: Callable[[TrainableModel], Engine],
        buffered: bool,
        full_batch: int,
        updating: threading.Lock,
    ) -> None:
        self._replica = replica
        self._copy_weight = copy_weight
        self._weights = {name: weight.detach() for name, weight in replica.trained_weights().items()}
        self._buffered = buffered
        self._waiting = {name: weight.clone() for name, weight in self._weights.items()} if buffered else self._weights
        self._version: int | None = None  # of the waiting weights, until they are taken
        self._handover = threading.RLock()
        self._turnstile = threading.Lock()  # locks are not fair, and a busy sampler could keep `refresh` out
        self._full_batch = full_batch
        self._open_turns = 0
        self._updating = updating
        self.engine = make_engine(replica)

    @property
    def busy(self) -> bool:
        return self.engine.busy

    def submit(self, request: Request) -> None:
        self._open_turns += len(request.max_tokens)
        self.engine.submit(request)

    def extend(self, sequence: SequenceId, observation: Segment, max_new_tokens: int) -> None:
        self._open_turns += 1
        self.engine.extend(sequence, observation, max_new_tokens)

    def release(self, sequence: SequenceId) -> None:
        self.engine.release(sequence)

    def step(self, on_idle: OnIdle = nothing) -> list[Turn]:
        if 0 < self._open_turns < self._full_batch:
            with self._updating:  # waits for its end
                pass
        with self._turnstile:
            pass
        with selected(self._replica.device), nullcontext() if self._buffered else self._handover:
            self._take_new_weights()
            turns = self.engine.step(on_idle)
        self._open_turns -= len(turns)
        return turns

    def resting(self) -> AbstractContextManager[object]:
        return self._updating

    def refresh(self, version: int) -> None:
        with self._turnstile, self._handover:
            for name, waiting in self._waiting.items():
                self._copy_weight(name, waiting)
            self._version = version

    def _take_new_weights(self) -> None:
        with self._handover:
            if self._version is None:
                return
            if self._buffered:
                for name, weight in self._weights.items():
                    weight.copy_(self._waiting[name])
            self.engine.refresh(self._version)
            if (features := self._replica.features) is not None:
                features.weights_changed()
                features.begin_step(self._version)
            self._version = None
