"""Sample groups and have them scored, for a training step or an evaluation."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from queue import SimpleQueue
from time import perf_counter
from typing import NamedTuple

import numpy as np

from tapetum.config.schema import Config
from tapetum.data.prompts import PromptBuilder
from tapetum.envs.pool import EnvironmentPool
from tapetum.errors import Diverged, UserError
from tapetum.model.pretrained import Pretrained
from tapetum.rewards.conventions import Answer, Verdict
from tapetum.rewards.scorer import Scorer
from tapetum.rollout.engine import Engine, OneTurnGroups, OnIdle, Request, SamplingParams, Upcoming, nothing
from tapetum.rollout.player import PlayedGroups, Player
from tapetum.types import Episode, Group, Problem
from tapetum.utils.device import same_gpu

# In a request's seed, to keep their random numbers apart.
TRAINING_STREAM = 0
EVALUATION_STREAM = 1
PROBE_STREAM = 2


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
            episode.excused = verdict.excused
        return self.group


class Job:
    """Requests that were submitted together. `done` gives their groups in order."""

    def __init__(
        self, requests: Sequence[Request], step: int, on_idle: OnIdle, upcoming: Upcoming, probe: bool
    ) -> None:
        self.requests = requests
        self.step = step
        self.on_idle = on_idle
        self.upcoming = upcoming
        self.probe = probe
        self.pending: dict[int, PendingGroup] = {}
        self.done: Future[list[PendingGroup]] = Future()
        self.started = self.ended = perf_counter()


class Collector:
    """Steps the engine for all the jobs that are open, so that the groups of several share one decode batch.

    With a `player`, groups are played turn by turn. Without one, each is a single turn.
    """

    def __init__(
        self, engine: Engine, scorer: Scorer, pretrained: Pretrained, player: Player | None, prefix: str = ""
    ) -> None:
        self.engine = engine
        self.scorer = scorer
        self.decode = pretrained.decode
        self.context = pretrained.spec.context
        self.player = player
        self.prefix = prefix  # of every response
        self._one_turn = OneTurnGroups(engine)
        self._played = None if player is None else PlayedGroups(player)
        self._new: SimpleQueue[Job | None] = SimpleQueue()  # None cancels
        self._jobs: dict[int, Job] = {}  # by the ids of their open requests, the oldest first
        self._sampled: deque[tuple[int, Group]] = deque()  # by request, and not yet sent to be scored
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._failing = threading.Lock()

    def request(self, problem: Problem, seed: tuple[int, ...], params: SamplingParams) -> Request:
        """A completion ends where the model's context does."""
        room = self.context - len(problem.prompt)
        return Request(problem, seed, replace(params, max_new_tokens=min(params.max_new_tokens, room)))

    def run_in_background(self) -> None:
        """From now on, sampling goes on while nobody waits for it."""
        self._thread = threading.Thread(target=self._serve, args=[same_gpu()], name="tapetum-sampler")
        self._thread.start()

    def submit(
        self,
        requests: Sequence[Request],
        step: int,
        on_idle: OnIdle = nothing,
        upcoming: Upcoming = list,
        probe: bool = False,
    ) -> Job:
        """A `probe` has one turn, and is not scored."""
        job = Job(requests, step, on_idle, upcoming, probe)
        with self._failing:
            if self._failure is not None:
                raise self._failure
            self._new.put(job)
        return job

    def wait(self, job: Job) -> list[PendingGroup]:
        while self._thread is None and not job.done.done():
            self._step()
        return job.done.result()

    def collect(self, requests: Sequence[Request], step: int, on_idle: OnIdle) -> list[PendingGroup]:
        return self.wait(self.submit(requests, step, on_idle))

    def _serve(self, select_gpu: Callable[[], None]) -> None:
        select_gpu()
        try:
            while True:
                self._step()
        except BaseException as error:
            with self._failing:
                self._failure = error
                unopened = [self._new.get() for _ in range(self._new.qsize())]
            for job in {*self._jobs.values(), *unopened}:
                if job is not None:
                    job.done.set_exception(error)

    def _step(self) -> None:
        while not self._jobs or not self._new.empty():
            self._open(self._new.get())
        for request, played in self._played.advance() if self._played else ():
            self._end_group(request, played)
        if not self.engine.busy:
            return
        newest = next(reversed(self._jobs.values()))

        def on_idle() -> None:
            self._hand_over()
            newest.on_idle()

        turns = self.engine.step(on_idle)
        self._hand_over()
        for turn in turns:
            if self._played and turn.sequence.request not in self._one_turn.open:
                self._played.end_turn(turn)
            elif group := self._one_turn.end_turn(turn):
                self._sampled.append((turn.sequence.request, group))
        if self._thread is not None or not self.engine.busy:  # otherwise, once the device has its next work
            self._hand_over()

    def _hand_over(self) -> None:
        while self._sampled:
            self._end_group(*self._sampled.popleft())

    def _open(self, job: Job | None) -> None:
        if job is None:
            raise CancelledError
        self._jobs |= {request.id: job for request in job.requests}
        if self._played is None:
            self.engine.look_ahead(job.upcoming)
        for request in job.requests:
            (self._one_turn if job.probe or self._played is None else self._played).add(request)

    def _end_group(self, request: int, group: Group) -> None:
        """It is scored while the others are still being sampled."""
        for episode in group.episodes:
            if not (finite := np.isfinite(episode.logprobs)).all():
                raise Diverged(int(episode.versions[~finite][0]))
        job = self._jobs[request]
        job.pending[request] = PendingGroup(group, [], Future()) if job.probe else self._score(group, job.step)
        del self._jobs[request]
        if len(job.pending) == len(job.requests):
            job.ended = perf_counter()
            job.done.set_result([job.pending[request.id] for request in job.requests])

    def _score(self, group: Group, step: int) -> PendingGroup:
        if self.player is None:
            texts = self.decode([episode.ids.tolist() for episode in group.episodes])
            for episode, text in zip(group.episodes, texts, strict=True):
                episode.text = self.prefix + text
        played = [episode for episode in group.episodes if episode.error is None]
        answers = [Answer(episode.text, episode.sampled_ids.tolist(), episode.transcript) for episode in played]
        return PendingGroup(group, played, self.scorer.submit(group.problem.task, answers, step))

    def cancel(self) -> None:
        """Sampling in another thread ends after the engine's present step."""
        self._new.put(None)
        self.engine.close()
        if self.player is not None:
            self.player.close()
        if self._thread is not None:
            self._thread.join()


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
