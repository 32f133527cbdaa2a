"""Where the loop gets its batches."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from time import perf_counter
from typing import Protocol

from tapetum.algorithm.advantages import counts_in_loss, custom_advantage, punish_failures, set_advantages
from tapetum.config.schema import Config
from tapetum.data.loader import PromptLoader
from tapetum.data.order import Cursor
from tapetum.errors import UserError
from tapetum.rollout.engine import OnIdle, Request, nothing
from tapetum.trainer.collector import (
    PROBE_STREAM,
    TRAINING_STREAM,
    Collector,
    Job,
    PendingGroup,
    episodes_of,
    require_a_reward,
    sampling_params,
)
from tapetum.trainer.teaching import TeacherViews
from tapetum.types import Group, Problem
from tapetum.utils.device import same_gpu

Seconds = dict[str, float]
_PROBE_TOKENS = 8


@dataclass
class Batch:
    sampled: list[Group]
    trained: list[Group]  # fewer, where tied groups were replaced
    cursor: Cursor
    seconds: Seconds
    probe: Group | None = None  # a few tokens from the newest weights, where the batch's are older
    on_idle: OnIdle = nothing  # for the learner to call


class BatchSource(Protocol):
    def batch(self, step: int) -> Batch:
        """The batch for weights of version `step`. Steps are asked for in order."""


class ReplySource(BatchSource):
    """Rows with their own replies, for supervised training."""

    def __init__(self, prompts: PromptLoader, rows: int) -> None:
        self.prompts = prompts
        self.rows = rows

    def batch(self, step: int) -> Batch:
        seconds: Seconds = defaultdict(float)
        with _timed(seconds, "data_seconds"):
            groups = [with_reply(problem) for _, problem in self.prompts.take(self.rows)]
        return Batch(groups, groups, self.prompts.cursor, dict(seconds), on_idle=self.prompts.prepare)


def with_reply(problem: Problem) -> Group:
    assert problem.reply is not None
    return Group(problem, [problem.reply])


class RolloutSource(BatchSource):
    """Sampled and scored groups. With `rollout.max_staleness`, later ones are collected while the learner updates."""

    def __init__(
        self, collector: Collector, prompts: PromptLoader, config: Config, teacher: TeacherViews | None
    ) -> None:
        self.collector = collector
        self.teacher = teacher
        self.advantage = custom_advantage(config.algorithm)
        self.refills = 0 if teacher else config.algorithm.max_refills  # with a teacher, a tied group still teaches
        self.prompts = prompts
        self.config = config
        self._thread = ThreadPoolExecutor(1, "tapetum-batches", same_gpu())
        self._started: deque[Future[Callable[[], Batch]]] = deque()
        self._loading = threading.Lock()  # with staleness, two threads call the loader
        self._probed: Problem | None = None
        self._sampled_until = 0.0
        if config.rollout.max_staleness:
            collector.run_in_background()

    def batch(self, step: int) -> Batch:
        """The lag is bounded by when a batch is let in, so however slow it is, it never has to be thrown away."""
        ahead = self.config.rollout.max_staleness
        batch = self._earlier_batch(step, ahead) if ahead else self._start(step)()
        oldest = min(episode.version for episode in episodes_of(batch.sampled))
        if step - oldest > ahead:
            raise UserError(
                f"Step {step + 1} was sampled with the weights of step {oldest}, beyond "
                f"rollout.max_staleness={ahead}. A weight sync was missed."
            )
        return batch

    def _earlier_batch(self, step: int, ahead: int) -> Batch:
        """Lets in the batches that may now start. A lagging one cannot show a fault of the sampler, so a probe does."""
        probe = None
        if self._probed is not None:
            params = sampling_params(self.config, 1)
            request = Request(
                self._probed,
                (self.config.seed, PROBE_STREAM, step),
                params,
                [min(_PROBE_TOKENS, params.max_new_tokens)],
            )
            probe = self.collector.submit([request], step, probe=True)
        for later in range(step + len(self._started), min(step + ahead + 1, self.config.steps)):
            self._started.append(self._thread.submit(self._start, later))
        finish = self._started.popleft().result()
        batch = finish()
        if probe is not None:
            batch.probe = self.collector.wait(probe)[0].group
        problems = [group.problem for group in batch.sampled]
        self._probed = min(problems, key=lambda problem: (not problem.prompt.media, len(problem.prompt)))
        return batch

    def _start(self, step: int) -> Callable[[], Batch]:
        """Submit a step's groups. The function given back waits for them, and needs no more rows."""
        seconds: Seconds = defaultdict(float)
        job = self._submit(step, seconds)
        finish = partial(self._finish, job, self.prompts.cursor, step, seconds)
        if not self.refills:
            return finish
        batch = finish()  # now, since the rewards decide how many rows this step takes
        return lambda: batch

    def _submit(self, step: int, seconds: Seconds) -> Job:
        rollout = self.config.rollout
        params = sampling_params(self.config, rollout.group)
        with self._loading, _timed(seconds, "data_seconds"):
            drawn = self.prompts.take(rollout.prompts)
            seeds = self.config.seed, TRAINING_STREAM
            requests = [self.collector.request(problem, (*seeds, draw), params) for draw, problem in drawn]
        if not rollout.max_staleness:
            return self.collector.submit(requests, step, self.prompts.prepare, self.prompts.prepared)
        return self.collector.submit(requests, step, cache(self._prepare_unless_loading))

    def _prepare_unless_loading(self) -> None:
        """Rows that are being taken belong to a later batch, which will call this again."""
        if self._loading.acquire(blocking=False):
            try:
                self.prompts.prepare()
            finally:
                self._loading.release()

    def _sampled(self, job: Job, seconds: Seconds) -> list[PendingGroup]:
        """Time that several batches share counts for the earliest."""
        pending = self.collector.wait(job)
        seconds["sample_seconds"] += max(0.0, job.ended - max(job.started, self._sampled_until))
        self._sampled_until = max(self._sampled_until, job.ended)
        return pending

    def _finish(self, job: Job, cursor: Cursor, step: int, seconds: Seconds) -> Batch:
        """With `algorithm.max_refills`, groups that teach nothing are replaced by new ones, that many times at most."""
        algorithm = self.config.algorithm
        wanted = self.config.rollout.prompts
        sampled: list[Group] = []
        useful: list[Group] = []
        for refills_left in range(self.refills, -1, -1):
            pending = self._sampled(job, seconds)
            with _timed(seconds, "reward_seconds"):
                groups = [one.result() for one in pending]
            require_a_reward(episodes_of(groups))
            for group in groups:
                punish_failures(group)
                set_advantages(group, algorithm, self.config.longest_episode, self.advantage)
                if not group.tied and any(counts_in_loss(episode, algorithm) for episode in group.episodes):
                    useful.append(group)
            sampled += groups
            if len(useful) >= wanted or not refills_left:
                break
            job = self._submit(step, seconds)
            cursor = self.prompts.cursor
        trained = useful if self.refills and useful else sampled
        if self.teacher is not None:
            with _timed(seconds, "data_seconds"):
                self.teacher.add_to(trained)
        return Batch(sampled, trained[:wanted], cursor, dict(seconds))

    def close(self) -> None:
        self.collector.cancel()
        self._thread.shutdown(cancel_futures=True)


@contextmanager
def _timed(seconds: Seconds, name: str) -> Iterator[None]:
    start = perf_counter()
    yield
    seconds[name] += perf_counter() - start
