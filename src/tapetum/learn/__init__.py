"""The learner seam: scored groups in, an update out."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from torch import Tensor

from tapetum.types import Group


class Learner(Protocol):
    version: int  # counts the steps that changed the weights

    def update(self, groups: Sequence[Group], lr: float) -> dict[str, float | None]:
        """Train on groups whose advantages are set, and give the step's metrics."""

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Everything that training has changed: weights and optimizer."""

    def restore(self, tensors: Mapping[str, Tensor]) -> None: ...
