"""After a sync, a few tokens from each server are scored by the learner too."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from tapetum.config.schema import Config
from tapetum.errors import UserError
from tapetum.rollout.engine import Request, SamplingParams
from tapetum.rollout.trained import TrainedWeights
from tapetum.rollout.vllm.server import Server
from tapetum.types import Group, Problem, Segment

Sample = Callable[[Request], Group]
_FLOAT32_GAP = 1e-3
_ROUNDED_GAP = 0.25


class Probe:
    """Always the same prompt, so that a cache which outlived the old weights shows as well."""

    def __init__(self, learner: TrainedWeights, example: Problem, config: Config, banned: list[int]) -> None:
        self.learner = learner
        self.example = example
        self.config = config
        self.banned = banned
        rollout = config.rollout
        self.params = SamplingParams(min(4, rollout.group), min(8, rollout.max_new_tokens), rollout.temperature)
        self._proved: set[Server] = set()

    def prove(self, samplers: Mapping[Server, Sample]) -> None:
        with ThreadPoolExecutor(len(samplers)) as pool:
            groups = list(pool.map(lambda sample: sample(Request(self.example, (), self.params)), samplers.values()))
        for (server, sample), group in zip(samplers.items(), groups, strict=True):
            if not (gap := self.learner.gap([group])) <= (bound := self._bound(server)):
                raise UserError(
                    f"With the weights of step {self.learner.version}, the vLLM server at {server.url} and the trainer "
                    f"differ by {gap:.3g} in log-probability, and rollout.vllm.max_gap is {bound:g}. "
                    f"Likely cause: {self._cause(server, sample, bound)}"
                )
            self._proved.add(server)

    def _bound(self, server: Server) -> float:
        config = self.config
        exact = config.model.dtype == "float32" and "float32" in str(server.setting("model_config.dtype"))
        # On a GPU, vLLM's kernels may multiply float32 at lower precision.
        return config.rollout.vllm.max_gap or (_FLOAT32_GAP if exact and not server.on_gpu else _ROUNDED_GAP)

    def _cause(self, server: Server, sample: Sample, bound: float) -> str:
        if self.example.prompt.media:
            ids = self.example.prompt.ids[~np.isin(self.example.prompt.ids, self.banned)]
            text = Request(replace(self.example, prompt=Segment.text(ids)), (), self.params)
            if self.learner.gap([sample(text)]) <= bound:
                return "they agree on text alone, so its vision tower, image cache or pixel normalisation differs."
        if not self.learner.version:
            return f"it serves {server.name}, which is another model than model.path."
        if server in self._proved:
            return "it agreed before, so it did not load the new weights, or kept a cache of the old ones."
        return f"it serves {server.name}, which is another model than model.path, or it did not load the new weights."
