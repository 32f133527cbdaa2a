"""After a sync, a few tokens from each server are scored by the learner too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from tapetum.config.schema import Config
from tapetum.errors import UserError
from tapetum.model.base import TrainableModel
from tapetum.rollout.engine import Request, SamplingParams, Turn
from tapetum.rollout.vllm.server import Server
from tapetum.types import Sample, Segment, Window

Generate = Callable[[Request], list[Turn]]
_FLOAT32_GAP = 1e-3
_ROUNDED_GAP = 0.25
_TOKENS = 8  # of each completion


class TrainedWeights(Protocol):
    """What an engine in another process needs of the learner."""

    version: int
    model: TrainableModel

    def value(self, parameter: Tensor) -> Tensor: ...

    def gap(self, samples: Sequence[Sample]) -> float: ...

    def free_memory(self) -> None: ...


class Probe:
    """Always the same prompt, so that a cache which outlived the old weights shows as well."""

    def __init__(self, learner: TrainedWeights, example: Segment, config: Config, banned: list[int]) -> None:
        self.learner = learner
        self.example = example
        self.config = config
        self.banned = banned
        rollout = config.rollout
        self.params = SamplingParams(min(4, rollout.group), min(_TOKENS, rollout.max_new_tokens), rollout.temperature)
        self._proved: set[Server] = set()

    def prove(self, samplers: Mapping[Server, Generate]) -> None:
        for server, sample in samplers.items():
            samples = self._samples(sample, self.example)
            if not (gap := self.learner.gap(samples)) <= (bound := self._bound(server, samples)):
                raise UserError(
                    f"With the weights of step {self.learner.version}, the vLLM server at {server.url} and the trainer "
                    f"differ by {gap:.3g} in log-probability, and rollout.vllm.max_gap is {bound:g}. "
                    f"Likely cause: {self._cause(server, sample, bound)}"
                )
            self._proved.add(server)

    def _samples(self, sample: Generate, prompt: Segment) -> list[Sample]:
        return [Sample.of(Window(prompt, (turn.segment,))) for turn in sample(Request(prompt, (), self.params))]

    def _bound(self, server: Server, samples: Sequence[Sample]) -> float:
        """Rounding averages out less over a short answer. Over three tokens of SmolVLM's, it has reached 0.24."""
        rounded = _ROUNDED_GAP * (_TOKENS / max(len(one.logprobs) for one in samples)) ** 0.5
        config = self.config
        exact = config.model.dtype == "float32" and "float32" in str(server.setting("model_config.dtype"))
        # On a GPU, vLLM's kernels may multiply float32 at lower precision.
        return config.rollout.vllm.max_gap or (_FLOAT32_GAP if exact and not server.on_gpu else rounded)

    def _cause(self, server: Server, sample: Generate, bound: float) -> str:
        if self.example.media:
            text = Segment.text(self.example.ids[~np.isin(self.example.ids, self.banned)])
            if self.learner.gap(self._samples(sample, text)) <= bound:
                return "they agree on text alone, so its vision tower, image cache or pixel normalisation differs."
        if not self.learner.version:
            return f"it serves {server.name}, which is another model than model.path."
        if server in self._proved:
            return "it agreed before, so it did not load the new weights, or kept a cache of the old ones."
        return f"it serves {server.name}, which is another model than model.path, or it did not load the new weights."
