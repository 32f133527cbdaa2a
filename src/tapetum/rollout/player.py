"""Play groups of episodes. Each goes on as soon as its own observation comes."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from tapetum.data.prompts import PromptBuilder
from tapetum.envs.pool import EnvironmentPool
from tapetum.errors import Diverged
from tapetum.rollout.engine import Engine, Request, SequenceId, Turn
from tapetum.rollout.episode import Extend, LiveEpisode, Restart
from tapetum.types import Group, Problem
from tapetum.utils.device import beside_gpu, let_launches_pass
from tapetum.utils.log import WarnOnce

# An observation is waited for this long before the engine goes on without it. Quick ones then run together, and in the
# same batches every time. A GPU waits only when it has nothing else to do.
_GRACE_SECONDS = {"cpu": 0.25, "gpu": 0.05}
_PREPARING_THREADS = 3  # more only fight over the interpreter, unless other processes do their work


def _after_launches(work: Callable[..., Any], *arguments: Any) -> Any:
    let_launches_pass()
    return work(*arguments)


class Player:
    """With `snapshots`, each episode keeps a copy of its environment, for the rewards."""

    def __init__(self, engine: Engine, pool: EnvironmentPool, builder: PromptBuilder, snapshots: bool) -> None:
        self.engine = engine
        self.pool = pool
        self.builder = builder
        self.snapshots = snapshots
        rollout = builder.config.rollout
        self.capacity = max(rollout.env_workers, rollout.group, builder.config.eval.samples)
        self.threads = ThreadPoolExecutor(self.capacity, "tapetum-episode")
        threads = max(_PREPARING_THREADS, builder.workers.count if builder.workers else 0)
        self._preparing = ThreadPoolExecutor(threads, "tapetum-observation", beside_gpu())
        self.warn = WarnOnce()
        pool.tool_schemas()

    def prepare(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Few at a time and in order, so that the engine starts on the first observations while the rest are made."""
        return self._preparing.submit(_after_launches, work, *arguments).result()

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self._preparing.shutdown(wait=False, cancel_futures=True)


class _LiveGroup:
    def __init__(self, request: Request, episodes: list[LiveEpisode]) -> None:
        self.request = request
        self.episodes = episodes
        self.resetting = len(episodes)
        self.playing = len(episodes)

    def open(self) -> bool:
        """Renders the prompts, and says whether all share one."""
        first, *others = self.episodes
        first.open()
        shared = all(episode.starts_like(first) for episode in others)
        for episode in others:
            episode.open(first if episode.starts_like(first) else None)
        if not shared:
            for episode in others:
                episode.window.problem = episode.problem
        return shared

    def result(self) -> Group:
        first = self.episodes[0]
        routes = first.episode.windows[0].routes
        for live in self.episodes:
            (window, *later) = live.episode.windows
            if window.problem is None and not later:
                live.episode.routes = window.episode.routes
                live.episode.windows = []
        return Group(first.problem, [live.episode for live in self.episodes], routes)


class PlayedGroups:
    """The groups under way. The one thread that steps the engine calls this."""

    def __init__(self, player: Player) -> None:
        self.player = player
        self.engine = player.engine
        self.unstarted: deque[Request] = deque()
        self.playing = 0  # episodes that hold an environment, or are about to
        self.finished: list[_LiveGroup] = []
        self.sampling: dict[SequenceId, tuple[_LiveGroup, LiveEpisode]] = {}
        self.waiting: dict[Future[Any], tuple[float, Callable[[Any], None]]] = {}  # since when, and what follows

    def add(self, request: Request) -> None:
        self.unstarted.append(request)

    def advance(self) -> list[tuple[int, Group]]:
        """Pass on the environments' answers. Gives the groups that are over, by their request's id."""
        while self.unstarted and self.playing + len(self.unstarted[0].max_tokens) <= self.player.capacity:
            self._start(self.unstarted.popleft())
        self._take_results()
        finished = [(group.request.id, group.result()) for group in self.finished]
        self.finished.clear()
        return finished

    def _in_thread(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        self.waiting[self.player.threads.submit(_after_launches, work)] = perf_counter(), then

    def _take_results(self) -> None:
        """In the order in which they were asked for, and with those that they lead to."""
        on_gpu = self.player.builder.process.pin
        idle = not self.engine.busy
        starting = not self.sampling
        if idle and self.waiting:
            wait(self.waiting, return_when=FIRST_COMPLETED)
        woken = perf_counter()
        while self.waiting:
            if not on_gpu:
                newest = max(since for since, _ in self.waiting.values())
                wait(self.waiting, max(0, newest + _GRACE_SECONDS["cpu"] - perf_counter()))
            elif idle:
                wait(self.waiting, max(0, woken + _GRACE_SECONDS["gpu"] - perf_counter()))
            if not (ready := [future for future in self.waiting if future.done()]):
                return
            for future in ready:
                self.waiting.pop(future)[1](future.result())
            if starting and self.engine.busy:  # the resets must not use up the time for the prompts that follow them
                starting = False
                woken = perf_counter()
            if on_gpu and self.engine.busy and perf_counter() > woken + _GRACE_SECONDS["gpu"]:
                return

    def _start(self, request: Request) -> None:
        player = self.player
        seed = int(np.random.SeedSequence(request.seed).generate_state(1)[0] >> 1)
        episodes = [
            LiveEpisode(request.problem, seed, player.pool, player.builder, player.snapshots, player.prepare)
            for _ in request.max_tokens
        ]
        group = _LiveGroup(request, episodes)
        self.playing += len(episodes)
        for episode in episodes:
            self._in_thread(episode.reset, partial(self._after_reset, group))

    def _after_reset(self, group: _LiveGroup, _: None) -> None:
        group.resetting -= 1
        if not group.resetting:
            self._in_thread(group.open, partial(self._after_open, group))

    def _after_open(self, group: _LiveGroup, shared: bool) -> None:
        """An episode that has failed already draws one token, so that it is a completion like any other."""
        episodes = group.episodes
        limits = [
            1 if live.episode.error else limit for live, limit in zip(episodes, group.request.max_tokens, strict=True)
        ]
        if shared:
            self._submit(group, episodes, episodes[0].problem, limits, ())
        else:
            for number, (episode, limit) in enumerate(zip(episodes, limits, strict=True)):
                self._submit(group, [episode], episode.problem, [limit], (1 + number, 0))

    def _submit(
        self, group: _LiveGroup, episodes: list[LiveEpisode], problem: Problem, limits: list[int], salt: tuple[int, ...]
    ) -> None:
        request = Request(problem, (*group.request.seed, *salt), group.request.params, limits, multi_turn=True)
        for number, episode in enumerate(episodes):
            self.sampling[SequenceId(request.id, number)] = group, episode
        self.engine.submit(request)

    def end_turn(self, turn: Turn) -> None:
        segment = turn.segment
        assert segment.logprobs is not None and segment.versions is not None
        if not np.isfinite(segment.logprobs).all():
            raise Diverged(int(segment.versions.max()))
        _, episode = self.sampling[turn.sequence]
        self._in_thread(partial(episode.advance, turn), partial(self._after_turn, turn.sequence))

    def _after_turn(self, sequence: SequenceId, following: Extend | Restart | None) -> None:
        if isinstance(following, Extend):
            self.engine.extend(sequence, *following)
            return
        self.engine.release(sequence)
        group, live = self.sampling.pop(sequence)
        if following is not None:
            salt = 1 + group.episodes.index(live), len(live.episode.segments)
            self._submit(group, [live], following.problem, [following.limit], salt)
            return
        if error := live.episode.error:
            self.player.warn.about_error(f"An episode failed. {error}")
        self.playing -= 1
        group.playing -= 1
        if not group.playing:
            self.finished.append(group)
