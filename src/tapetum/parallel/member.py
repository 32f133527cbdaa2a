"""One rank's learner and sampler, which do what the first rank asks of all."""

import signal
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from tapetum.assembly import Assembly
from tapetum.device import same_gpu
from tapetum.errors import UserError
from tapetum.parallel.channel import Channel, explained
from tapetum.parallel.layout import Layout, choose_layout
from tapetum.parallel.ranked import RankedLearner
from tapetum.parallel.world import World
from tapetum.rollout import Meanwhile, Request, Sampling, nothing
from tapetum.rollout.native.replica import ReplicaEngine
from tapetum.run.checkpoints import Checkpoint
from tapetum.threads import together
from tapetum.types import Problem, Task


def without_pixels(problem: Problem) -> Problem:
    """Pixels are too large to broadcast. A rank that needs them makes them again from the row."""
    prompt = replace(problem.prompt, media=tuple(replace(m, pixels=torch.empty(0)) for m in problem.prompt.media))
    return Problem(problem.row, prompt, Task("", None, {}), table=problem.table)


class _Pixels:
    def __init__(self, parts: Assembly, ranks: int) -> None:
        self._table, self._threads = cache(parts.problems), max(1, parts.data_threads)
        self._build = lru_cache(2 * -(-parts.config.rollout.prompts // ranks))(
            lambda key, row: self._table(key).build(row)
        )

    def __call__(self, problems: list[Problem]) -> list[Problem]:
        for problem in filter(self._lacks, problems):
            self._table(problem.table)  # opened here, so that the threads do not each open it
        with ThreadPoolExecutor(self._threads, initializer=same_gpu()) as pool:
            return list(pool.map(self._restore, problems))

    @staticmethod
    def _lacks(problem: Problem) -> bool:
        return any(not item.pixels.numel() for item in problem.prompt.media)

    def _restore(self, problem: Problem) -> Problem:
        if not self._lacks(problem):
            return problem
        built = self._build(problem.table, problem.row)
        if not isinstance(built, Problem) or [m.key for m in built.prompt.media] != [
            m.key for m in problem.prompt.media
        ]:
            cause = "its media differ" if isinstance(built, Problem) else built
            raise UserError(f"{problem.table}: row {problem.row} is not the same on every rank: {cause}")
        return replace(problem, prompt=built.prompt)


class Member:
    """The channels call these methods on all ranks."""

    def __init__(self, parts: Assembly, layout: Layout) -> None:
        config, self.ranks = parts.config, layout.ranks
        self.learning, self.sampling = Channel(parts.device), Channel(parts.device)
        self.learning.target = self.sampling.target = self
        self._pixels = _Pixels(parts, layout.data)
        replica = parts.model() if config.rollout.engine == "native" else None
        # A sampler in another thread may share these too, since nothing changes them.
        features = None if replica is None or config.model.train_vision else replica.features
        if config.parallel.backend == "megatron":
            from tapetum.learn.megatron.learner import MegatronLearner as Backend
        else:
            from tapetum.parallel.learner import ShardedLearner as Backend  # type: ignore[assignment]
        self.learner: RankedLearner = Backend(parts, layout, self._pixels, features)
        self.update, self.gap, self.gather = self.learner.update, self.learner.gap, self.learner.gather
        self.free_memory, self.engine = self.learner.free_memory, None
        if replica is not None:
            self.engine = ReplicaEngine(
                replica, self.learner.copy_weight, parts.engine, config.rollout.max_staleness > 0
            )

    def refresh(self, version: int) -> None:
        assert self.engine is not None
        self.engine.refresh(version)

    def restore(self, folder: Path) -> None:
        self.learner.restore(Checkpoint(folder))

    def save(self, folder: Path) -> list[list[str] | Exception]:
        try:
            return self.learning.gather(self.learner.save(folder))
        except (OSError, SafetensorError) as error:
            return self.learning.gather(OSError(f"rank {self.learner.rank}: {error}"))

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, meanwhile: Meanwhile = nothing
    ) -> list[list[tuple[int, Any, Any]] | Exception]:
        assert self.engine is not None
        share = range(self.learner.rank, len(requests), self.ranks)
        try:
            problems = self._pixels([requests[index].problem for index in share])
            own = [replace(requests[index], problem=problem) for index, problem in zip(share, problems, strict=True)]
            groups = [
                (share[at], group.completions, group.routes)
                for at, group in self.engine.generate(own, sampling, meanwhile)
            ]
        except UserError as error:
            return self.sampling.gather(error)
        return self.sampling.gather(groups)


def follow(parts: Assembly, world: World) -> None:
    """As any other rank, until the first dismisses it. That one decides what a signal means, and may still save."""
    layout = choose_layout(parts.config, parts.spec, world.size)
    assert layout is not None
    with ExitStack() as cleanup:
        cleanup.enter_context(world.joined(parts.device))
        member = Member(parts, layout)
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            cleanup.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        try:
            together([member.learning.serve, member.sampling.serve], None)
        except RuntimeError as error:
            raise explained(error) from error.__cause__
