"""What an engine in another process needs of the weights that are being trained."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from tapetum.model.base import TrainableModel
from tapetum.types import Group


class TrainedWeights(Protocol):
    version: int  # counts the steps that changed the weights
    model: TrainableModel  # whole; where ranks share the weights, only its names and shapes

    def value(self, parameter: Tensor) -> Tensor:
        """The whole current value of one of `model`'s parameters. Export and weight sync stream through this."""

    def gap(self, groups: Sequence[Group]) -> float:
        """The mean absolute difference between the sampler's log-probabilities and the current weights'."""

    def free_memory(self) -> None:
        """Hand the device memory that is only cached back to other processes."""
