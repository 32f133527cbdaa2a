"""Sample groups and have them scored, for a training step or an evaluation."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import NamedTuple

import numpy as np

from tapetum.config.schema import RolloutConfig
from tapetum.errors import Diverged, UserError
from tapetum.rewards.conventions import Answer, Verdict
from tapetum.rewards.scorer import Scorer
from tapetum.rollout.engine import Engine, OnIdle, Request, SamplingParams, generate
from tapetum.types import Episode, Group

# In a request's seed, to keep their random numbers apart.
TRAINING_STREAM = 0
EVALUATION_STREAM = 1


class PendingGroup(NamedTuple):
    """Sampled, and being scored."""

    group: Group
    verdicts: Future[list[Verdict]]

    def result(self) -> Group:
        for episode, verdict in zip(self.group.episodes, self.verdicts.result(), strict=True):
            episode.reward = verdict.score
            episode.scores = verdict.extras
            episode.error = verdict.error
            episode.retried = verdict.retried
        return self.group


class Collector:
    def __init__(self, engine: Engine, scorer: Scorer, decode: Callable[[list[list[int]]], list[str]]) -> None:
        self.engine = engine
        self.scorer = scorer
        self.decode = decode
        self._sampling = threading.Lock()  # an evaluation takes its turn between two batches
        self._cancelled = False

    def collect(self, requests: Sequence[Request], step: int, on_idle: OnIdle) -> list[PendingGroup]:
        """A group is sent to be scored as soon as it is complete, while the others are still being sampled."""
        pending: dict[int, PendingGroup] = {}
        with self._sampling:
            for index, group in generate(self.engine, requests, on_idle):
                if self._cancelled:
                    raise CancelledError
                for episode in group.episodes:
                    if not (finite := np.isfinite(episode.logprobs)).all():
                        raise Diverged(int(episode.versions[~finite][0]))
                pending[index] = self._score(group, step)
        return [pending[index] for index in sorted(pending)]

    def _score(self, group: Group, step: int) -> PendingGroup:
        ids = [episode.sampled_ids.tolist() for episode in group.episodes]
        texts = self.decode(ids)
        for episode, text in zip(group.episodes, texts, strict=True):
            episode.text = text
        return PendingGroup(group, self.scorer.submit(group.problem.task, list(map(Answer, texts, ids)), step))

    def cancel(self) -> None:
        """Sampling in another thread ends with its next complete group."""
        self._cancelled = True
        self.engine.close()


def sampling_params(rollout: RolloutConfig, n: int) -> SamplingParams:
    return SamplingParams(n, rollout.max_new_tokens, rollout.temperature, rollout.top_k, rollout.top_p)


def episodes_of(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def require_a_reward(episodes: Sequence[Episode]) -> None:
    errors = Counter(episode.error for episode in episodes)
    if None not in errors:
        raise UserError(f"reward: every completion failed. {errors.most_common(1)[0][0]}")
