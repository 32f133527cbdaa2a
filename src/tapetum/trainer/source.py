"""Where the loop gets its batches."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Protocol

from tapetum.algorithm.advantages import counts_in_loss, set_advantages
from tapetum.config.schema import Config
from tapetum.data.loader import Cursor, PromptLoader
from tapetum.errors import UserError
from tapetum.rollout.engine import Request
from tapetum.trainer.collector import (
    TRAINING_STREAM,
    Collector,
    PendingGroup,
    episodes_of,
    require_a_reward,
    sampling_params,
)
from tapetum.types import Group

Seconds = dict[str, float]


@dataclass
class Batch:
    sampled: list[Group]
    trained: list[Group]  # fewer, where tied groups were replaced
    cursor: Cursor
    seconds: Seconds


class BatchSource(Protocol):
    def batch(self, step: int) -> Batch:
        """The batch for weights of version `step`. Steps are asked for in order."""


class RolloutSource(BatchSource):
    """Sampled and scored groups. With `rollout.max_staleness`, later ones are collected while the learner updates."""

    def __init__(self, collector: Collector, prompts: PromptLoader, config: Config) -> None:
        self.collector = collector
        self.prompts = prompts
        self.config = config
        self._thread = ThreadPoolExecutor(1, "tapetum-sampler")
        self._started: deque[Future[Callable[[], Batch]]] = deque()

    def batch(self, step: int) -> Batch:
        """The lag is bounded by when a batch is let in, so however slow it is, it never has to be thrown away."""
        ahead = self.config.rollout.max_staleness
        if ahead:
            for later in range(step + len(self._started), min(step + ahead + 1, self.config.steps)):
                self._started.append(self._thread.submit(self._start, later))
            finish = self._started.popleft().result()
        else:
            finish = self._start(step)
        batch = finish()
        oldest = min(episode.version for episode in episodes_of(batch.sampled))
        if step - oldest > ahead:
            raise UserError(
                f"Step {step + 1} was sampled with the weights of step {oldest}, beyond "
                f"rollout.max_staleness={ahead}. A weight sync was missed."
            )
        return batch

    def _start(self, step: int) -> Callable[[], Batch]:
        """Sample a step's groups. The function given back waits for their rewards, and needs no more rows."""
        seconds: Seconds = defaultdict(float)
        pending = self._sample(step, seconds)
        finish = partial(self._finish, pending, self.prompts.cursor, step, seconds)
        if not self.config.algorithm.max_refills:
            return finish
        batch = finish()  # now, since the rewards decide how many rows this step takes
        return lambda: batch

    def _sample(self, step: int, seconds: Seconds) -> list[PendingGroup]:
        rollout = self.config.rollout
        params = sampling_params(self.config, rollout.group)
        with _timed(seconds, "data_seconds"):
            drawn = self.prompts.take(rollout.prompts)
            requests = [Request(problem, (self.config.seed, TRAINING_STREAM, draw), params) for draw, problem in drawn]
        with _timed(seconds, "sample_seconds"):
            return self.collector.collect(requests, step, self.prompts.prepare)

    def _finish(self, pending: list[PendingGroup], cursor: Cursor, step: int, seconds: Seconds) -> Batch:
        """With `algorithm.max_refills`, groups that teach nothing are replaced by new ones, that many times at most."""
        algorithm = self.config.algorithm
        wanted = self.config.rollout.prompts
        sampled: list[Group] = []
        useful: list[Group] = []
        for refills_left in range(algorithm.max_refills, -1, -1):
            with _timed(seconds, "reward_seconds"):
                groups = [one.result() for one in pending]
            require_a_reward(episodes_of(groups))
            for group in groups:
                set_advantages(group, algorithm, self.config.longest_episode)
                if not group.tied and any(counts_in_loss(episode, algorithm) for episode in group.episodes):
                    useful.append(group)
            sampled += groups
            if len(useful) >= wanted or not refills_left:
                break
            pending = self._sample(step, seconds)
            cursor = self.prompts.cursor
        trained = useful if algorithm.max_refills and useful else sampled
        return Batch(sampled, trained[:wanted], cursor, dict(seconds))

    def close(self) -> None:
        self.collector.cancel()
        self._thread.shutdown(cancel_futures=True)


@contextmanager
def _timed(seconds: Seconds, name: str) -> Iterator[None]:
    start = perf_counter()
    yield
    seconds[name] += perf_counter() - start
