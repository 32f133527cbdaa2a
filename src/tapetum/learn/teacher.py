"""A teacher's log-probabilities for the student's sampled tokens."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from tapetum.learn.backends.base import Backend
from tapetum.learn.packing import Branch, MicroBatch, PackedGroup
from tapetum.learn.stage import Scored
from tapetum.types import Episode, Group, Segment


def _key(segments: Sequence[Segment]) -> tuple[object, ...]:
    return tuple((segment.ids.tobytes(), *(item.key for item in segment.media)) for segment in segments)


class Teacher:
    """A frozen model on a back end of its own, so its size, family and layout need not be the student's."""

    def __init__(self, backend: Backend, temperature: float) -> None:
        self.backend = backend
        self.temperature = temperature
        self._steps = 0

    @torch.no_grad()
    def score(self, episodes: Sequence[Episode]) -> None:
        """Set their `teacher_logprobs`, on every rank. Equal prompts run once, and so do equal episodes."""
        trees: dict[object, PackedGroup] = {}
        distinct: dict[object, Branch] = {}
        branches = []
        for episode in episodes:
            view = episode.for_teacher
            assert view is not None and view.problem is not None
            prompt = _key([view.problem.prompt])
            key = prompt, _key(view.episode.segments)
            if key not in distinct:
                distinct[key] = Branch.of(view.episode)
                trees.setdefault(prompt, PackedGroup(Group(view.problem, []), [])).branches.append(distinct[key])
            branches.append(distinct[key])
        ends = list(accumulate(branch.episode.length for branch in distinct.values()))
        places = {id(b): slice(end - b.episode.length, end) for b, end in zip(distinct.values(), ends, strict=True)}
        scored: list[tuple[MicroBatch, Scored]] = []
        batches = self.backend.pack(list(trees.values()))
        self.backend.run(self.backend.policy, batches, self.temperature, lambda *pair: scored.append(pair))
        if (features := self.backend.policy.features) is not None:
            self._steps += 1
            features.begin_step(self._steps)

        logprobs = np.zeros(max(ends, default=0), np.float32)
        for batch, scores in scored:
            parts = scores.logprobs.cpu().split([episode.length for episode in batch.episodes]) if batch.groups else ()
            for branch, part in zip(batch.branches, parts, strict=True):
                logprobs[places[id(branch)]] = part.numpy()
        logprobs = self.backend.all_reduce(logprobs)
        for episode, branch in zip(episodes, branches, strict=True):
            episode.teacher_logprobs = logprobs[places[id(branch)]]
