"""The native engine on its own copy of the trained weights, so that it can sample during an update."""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence

from tapetum.model.decoder import Model
from tapetum.rollout import Engine, Request, Sampling
from tapetum.types import Group


def _replicate(model: Model) -> Model:
    """Frozen weights are shared, and so are a frozen tower's features."""
    shared: list[object] = [model.spec, *(weight for weight in model.parameters() if not weight.requires_grad)]
    if model.features is not None and not model.features.trained:
        shared.append(model.features)
    return copy.deepcopy(model, {id(part): part for part in shared})


class ReplicaEngine:
    """New weights wait in a third copy until a batch starts. So neither side waits, and a batch has one version."""

    def __init__(self, model: Model, make_engine: Callable[[Model], Engine]) -> None:
        self._replica = _replicate(model)
        self._learners = [weight.detach() for weight in model.trained_weights().values()]
        self._waiting = [weight.clone() for weight in self._learners]
        self._version: int | None = None  # of the waiting weights, until they are taken
        self._handover, self._sampling = threading.Lock(), threading.Lock()
        self._engine = make_engine(self._replica)

    def refresh(self, version: int) -> None:
        with self._handover:
            for waiting, weight in zip(self._waiting, self._learners, strict=True):
                waiting.copy_(weight)
            self._version = version

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Group]]:
        with self._sampling:  # an evaluation takes its turn between two batches
            self._take_new_weights()
            yield from self._engine.generate(requests, sampling)

    def _take_new_weights(self) -> None:
        with self._handover:
            if self._version is None:
                return
            for weight, waiting in zip(self._replica.trained_weights().values(), self._waiting, strict=True):
                weight.detach().copy_(waiting)
            self._engine.refresh(self._version)
            self._version = None
        if self._replica.features is not None and self._replica.features.trained:
            self._replica.features.weights_changed()
