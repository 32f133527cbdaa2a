"""The learners of all ranks as one, so that the loop is the same for one process and for many."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch import Tensor

from tapetum.launch.rpc import CollectiveRpc
from tapetum.learn.learner import Learner
from tapetum.model.base import TrainableModel
from tapetum.run.checkpoints import Checkpoint
from tapetum.run.signals import Signals
from tapetum.types import Array, Minibatch, Sample


class DistributedLearner(Learner):
    """On the first rank. A signal waits until a call has ended, since it would leave the ranks out of step."""

    def __init__(self, model: TrainableModel, rpc: CollectiveRpc, signals: Signals) -> None:
        self.model = model
        self._rpc = rpc
        self._signals = signals
        self._names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
        # The parts of a stacked projection are asked for in turn, each with the same two LoRA factors.
        self._gathered = lru_cache(3)(lambda name: self.call("gather", name))

    def call(self, method: str, *arguments: Any, sent: tuple[Any, ...] | None = None) -> Any:
        with self._signals.held():
            return self._rpc.call(method, *arguments, sent=sent)

    def update(self, minibatches: Sequence[Minibatch], lr: float) -> dict[str, float | None]:
        self._gathered.cache_clear()
        self.whole = False  # after a failure the ranks are out of step, and cannot save
        sent = [Minibatch([], total) for _, total in minibatches]  # the back end hands each rank its own samples
        learned = self.call("update", minibatches, lr, sent=(sent, lr))
        self.version += 1
        self.whole = True
        return learned

    def logprobs(self, samples: Sequence[Sample], model: str = "policy") -> list[Array]:
        self._gathered.cache_clear()
        return self.call("logprobs", samples, model, sent=([], model))

    def value(self, parameter: Tensor) -> Tensor:
        return self._gathered(self._names[parameter])

    def free_memory(self) -> None:
        self.call("free_memory")

    def save(self, folder: Path) -> dict[str, str]:
        files: dict[str, str] = {}
        for result in self.call("save", folder.absolute()):
            if isinstance(result, Exception):
                raise result
            files |= result
        return files

    def restore(self, checkpoint: Checkpoint) -> None:
        self.call("restore", checkpoint.folder.absolute())
        self.version = checkpoint.state["step"]
