"""Completions that agree so far share their matrix products. Short answers on a CPU mostly do."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tapetum.device import upload
from tapetum.kernels.delta_rule import DeltaInputs
from tapetum.kernels.norm import Scale
from tapetum.model.mixers import Core
from tapetum.rollout.native.jobs import Job

_LONGEST = 16  # later, hardly any still agree


class Twins:
    """A `Core` for the distinct rows alone. Every row still fills its own cache, through the `core` of them all."""

    def __init__(self, core: Core, first: Tensor, spread: Tensor) -> None:
        self.core, self.first, self.spread = core, first, spread

    @classmethod
    def among(cls, jobs: Sequence[Job], core: Core, device: torch.device) -> "Twins | None":
        kinds: dict[object, int] = {}
        histories = ((job, *s.ids) if len(s.ids) <= _LONGEST else s for job in jobs for s in job.running)
        spread = np.array([kinds.setdefault(history, len(kinds)) for history in histories])
        if len(kinds) == len(spread):
            return None
        return cls(core, upload(np.unique(spread, return_index=True)[1], device), upload(spread, device))

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, scales: tuple[Scale, Scale] | None) -> Tensor:
        return self.core.attend(index, q[self.spread], k[self.spread], v[self.spread], scales)[self.first]

    def convolve(self, index: int, x: Tensor, weight: Tensor) -> Tensor:
        return self.core.convolve(index, x[self.spread], weight)[self.first]

    def recur(self, index: int, inputs: DeltaInputs) -> Tensor:
        q, k, v, a, b = (part[self.spread] for part in inputs[:5])
        return self.core.recur(index, DeltaInputs(q, k, v, a, b, inputs.log_rate, inputs.a_bias))[self.first]
