"""Sequences that agree so far share their matrix products. Short answers on a CPU mostly do."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from tapetum.kernels.types import DeltaInputs, Rule, Scale
from tapetum.model.native.mixers import AttentionBackend, RotatedBackend
from tapetum.rollout.sequence import Sequence
from tapetum.utils.device import upload

_LONGEST = 16  # later, hardly any still agree


class Backend(AttentionBackend, RotatedBackend, Protocol):
    """For either kind of layer."""


class DistinctRows:
    """Runs the distinct rows alone. Every row still fills its own cache, through the `backend` of them all."""

    def __init__(self, backend: Backend, first: Tensor, spread: Tensor) -> None:
        self.backend = backend
        self.first = first
        self.spread = spread

    @classmethod
    def among(cls, sequences: list[Sequence], backend: Backend, device: torch.device) -> "DistinctRows | None":
        """None where no two agree."""
        kinds: dict[object, int] = {}
        spread = []
        for sequence in sequences:
            may_agree = len(sequence.ids) <= _LONGEST
            kind = (sequence.history_key, *sequence.ids) if may_agree else sequence
            spread.append(kinds.setdefault(kind, len(kinds)))
        if len(kinds) == len(spread):
            return None
        first = np.unique(spread, return_index=True)[1]
        return cls(backend, upload(first, device), upload(np.array(spread), device))

    @classmethod
    def of_extensions(
        cls, sequences: list[Sequence], lengths: list[int], backend: Backend, device: torch.device
    ) -> "DistinctRows | None":
        """For a row that holds `lengths` new tokens of each sequence."""
        starts = np.cumsum(lengths) - lengths
        leaders: dict[object, int] = {}
        sources = [
            leaders.setdefault(sequence.history_key, start) for sequence, start in zip(sequences, starts, strict=True)
        ]
        if len(leaders) == len(sequences):
            return None
        tokens = np.concatenate([source + np.arange(length) for source, length in zip(sources, lengths, strict=True)])
        first, spread = np.unique(tokens, return_inverse=True)
        return cls(backend, upload(first, device), upload(spread, device))

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, scales: tuple[Scale, Scale] | None) -> Tensor:
        return self.backend.attend(index, q[self.spread], k[self.spread], v[self.spread], scales)[self.first]

    @property
    def positions(self) -> Tensor:
        return self.backend.positions[:, self.first]

    def attend_rotated(self, index: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule, stores: bool) -> Tensor:
        q, k, v = (x[self.spread] for x in (q, k, v))
        return self.backend.attend_rotated(index, q, k, v, rule, stores)[self.first]

    def convolve(self, index: int, x: Tensor, weight: Tensor) -> Tensor:
        return self.backend.convolve(index, x[self.spread], weight)[self.first]

    def recur(self, index: int, inputs: DeltaInputs) -> Tensor:
        q, k, v, a, b = (part[self.spread] for part in inputs[:5])
        return self.backend.recur(index, DeltaInputs(q, k, v, a, b, inputs.log_rate, inputs.a_bias))[self.first]
