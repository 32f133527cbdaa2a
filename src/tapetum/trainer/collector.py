"""Sample groups and have them scored, for a training step or an evaluation."""

import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import NamedTuple

import numpy as np

from tapetum.config.schema import Config
from tapetum.data.prompts import PromptBuilder
from tapetum.envs.pool import EnvironmentPool
from tapetum.errors import Diverged, UserError
from tapetum.model.pretrained import Pretrained
from tapetum.rewards.conventions import Answer, Verdict
from tapetum.rewards.scorer import Scorer
from tapetum.rollout.engine import Engine, OnIdle, Request, SamplingParams, generate
from tapetum.rollout.player import Player
from tapetum.types import Episode, Group

# In a request's seed, to keep their random numbers apart.
TRAINING_STREAM = 0
EVALUATION_STREAM = 1


class PendingGroup(NamedTuple):
    """Sampled, and being scored."""

    group: Group
    played: list[Episode]  # those that did not fail on the way
    verdicts: Future[list[Verdict]]

    def result(self) -> Group:
        for episode, verdict in zip(self.played, self.verdicts.result(), strict=True):
            episode.reward = verdict.score
            episode.scores = verdict.extras
            episode.error = verdict.error
            episode.retried = verdict.retried
        return self.group


class Collector:
    """With a `player`, groups are played turn by turn. Without one, each is a single turn."""

    def __init__(
        self, engine: Engine, scorer: Scorer, pretrained: Pretrained, player: Player | None, prefix: str = ""
    ) -> None:
        self.engine = engine
        self.scorer = scorer
        self.decode = pretrained.decode
        self.player = player
        self.prefix = prefix  # of every response
        self._sampling = threading.Lock()  # an evaluation takes its turn between two batches
        self._cancelled = False

    def collect(self, requests: Sequence[Request], step: int, on_idle: OnIdle) -> list[PendingGroup]:
        """A group is sent to be scored as soon as it is complete, while the others are still being sampled."""
        pending: dict[int, PendingGroup] = {}
        with self._sampling:
            play = partial(generate, self.engine) if self.player is None else self.player.play
            for index, group in play(requests, on_idle):
                if self._cancelled:
                    raise CancelledError
                for episode in group.episodes:
                    if not (finite := np.isfinite(episode.logprobs)).all():
                        raise Diverged(int(episode.versions[~finite][0]))
                pending[index] = self._score(group, step)
        return [pending[index] for index in sorted(pending)]

    def _score(self, group: Group, step: int) -> PendingGroup:
        if self.player is None:
            texts = self.decode([episode.ids.tolist() for episode in group.episodes])
            for episode, text in zip(group.episodes, texts, strict=True):
                episode.text = self.prefix + text
        played = [episode for episode in group.episodes if episode.error is None]
        answers = [Answer(episode.text, episode.sampled_ids.tolist(), episode.transcript) for episode in played]
        return PendingGroup(group, played, self.scorer.submit(group.problem.task, answers, step))

    def cancel(self) -> None:
        """Sampling in another thread ends with its next complete group."""
        self._cancelled = True
        self.engine.close()
        if self.player is not None:
            self.player.close()


def open_collector(
    engine: Engine, scorer: Scorer, environments: EnvironmentPool | None, builder: PromptBuilder
) -> Collector:
    player = None if environments is None else Player(engine, environments, builder, scorer.wants_environments())
    return Collector(engine, scorer, builder.pretrained, player, builder.template.response_prefix)


def sampling_params(config: Config, n: int) -> SamplingParams:
    rollout = config.rollout
    limit = min(rollout.max_new_tokens, config.longest_episode)
    return SamplingParams(n, limit, rollout.temperature, rollout.top_k, rollout.top_p, tuple(rollout.stop))


def episodes_of(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def require_a_reward(episodes: Sequence[Episode]) -> None:
    errors = Counter(episode.error for episode in episodes)
    if None not in errors:
        cause = str(errors.most_common(1)[0][0])
        key = "environment" if cause.startswith("environment") else "reward"
        raise UserError(f"{key}: every completion failed. {cause.removeprefix('environment: ')}")
