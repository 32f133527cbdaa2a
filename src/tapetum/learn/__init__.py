"""The learner seam: scored groups in, an update out."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from tapetum.types import Group

if TYPE_CHECKING:
    from torch import Tensor

    from tapetum.model.decoder import Model
    from tapetum.run.checkpoints import Checkpoint


class Learner(Protocol):
    version: int  # counts the steps that changed the weights
    model: "Model"  # whole; where ranks share the weights, only its names and shapes

    def update(self, groups: Sequence[Group], lr: float) -> dict[str, float | None]:
        """Train on groups whose advantages are set, and give the step's metrics."""

    def gap(self, groups: Sequence[Group]) -> float:
        """The mean absolute difference between the sampler's log-probabilities and the current weights'."""

    def value(self, parameter: "Tensor") -> "Tensor":
        """The whole current value of one of `model`'s parameters. Export and weight sync stream through this."""

    def free_memory(self) -> None:
        """Hand the device memory that is only cached back to other processes."""

    def save(self, folder: Path) -> list[str]:
        """Write everything that training has changed, and name the files."""

    def restore(self, checkpoint: "Checkpoint") -> None: ...
