"""The host's record of a group while it is being sampled."""

import numpy as np

from tapetum.rollout import Request, Sampling
from tapetum.types import Array, Completion, Group


class Sample:
    def __init__(self, seed: tuple[int, ...], limit: int) -> None:
        # Drawn beforehand, so that a completion does not depend on what it was batched with.
        self.uniforms = np.random.default_rng(seed).random(limit, dtype=np.float32)
        self.limit, self.stopped = limit, False
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.routes: list[Array] = []
        self.pages: list[int] = []
        self.slot = 0

    @property
    def done(self) -> bool:
        return self.stopped or len(self.ids) >= self.limit

    def extend(self, ids: list[int], logprobs: list[float], stops: frozenset[int]) -> int:
        """Take new tokens up to the first stop or the limit, and say how many that was."""
        ids = ids[: self.limit - len(self.ids)]
        if not stops.isdisjoint(ids):
            ids = ids[: next(place for place, token in enumerate(ids) if token in stops) + 1]
            self.stopped = True
        self.ids += ids
        self.logprobs += logprobs[: len(ids)]
        return len(ids)


class Job:
    def __init__(self, index: int, request: Request, sampling: Sampling) -> None:
        self.index, self.problem, self.prompt = index, request.problem, request.problem.prompt
        self.next_position = self.prompt.next_position
        limits = request.limits or [sampling.max_new_tokens] * sampling.group
        self.samples = [Sample((*request.seed, number), limit) for number, limit in enumerate(limits)]
        self.running: list[Sample] = []  # the samples that hold cache memory
        self.pages: list[int] = []
        self.routes: Array | None = None

    @property
    def parked(self) -> list[Sample]:
        """Samples that have not started, or had to give their memory back."""
        return [sample for sample in self.samples if not sample.done and not sample.slot]

    def group(self, version: int) -> Group:
        completions = [
            Completion(
                np.array(sample.ids, np.int64),
                np.array(sample.logprobs, np.float32),
                truncated=not sample.stopped,
                version=version,
                routes=None if self.routes is None else np.concatenate([self.routes[:0], *sample.routes]),
            )
            for sample in self.samples
        ]
        return Group(self.problem, completions, self.routes)
