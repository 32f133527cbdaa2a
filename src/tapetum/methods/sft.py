"""Supervised training on the replies that the rows hold."""

from collections.abc import Callable
from statistics import fmean
from time import perf_counter
from typing import Any

import numpy as np

from tapetum.algorithm.objectives import Supervised
from tapetum.config.load import require
from tapetum.errors import UserError
from tapetum.evaluation.held_out import Sums
from tapetum.evaluation.outcomes import named
from tapetum.learn.learner import Learner
from tapetum.learn.objective import Objective
from tapetum.methods.base import Batch, BatchSource, Method, Supplies
from tapetum.types import Group, Minibatch, Problem, Sample


class Sft(Method):
    learning_rates = 2e-5, 2e-4
    replies = 1

    @property
    def rows_per_step(self) -> int:
        return self.config.sft.rows

    def vet(self) -> None:
        config = self.config
        require(config, "data.train")
        plays = (
            {"environment": config.environment, "tools": config.tools, "agent": config.agent}
            if not self.samples
            else {}
        )
        for key, value in {"teacher.path": config.teacher.path, **plays}.items():
            if value:
                raise UserError(f"{key} has no use in {config.method}, which learns from the replies in data.train")

    def objective(self) -> Objective:
        return Supervised()

    def source(self, supplies: Supplies) -> BatchSource:
        return ReplySource(supplies, self.rows_per_step, self.minibatch)

    def minibatch(self, problems: list[Problem]) -> Minibatch:
        samples = [Sample.of(window) for problem in problems for reply in problem.replies for window in reply.windows]
        return Minibatch(samples, sum(len(sample.logprobs) for sample in samples))

    def held_out_sums(self, learner: Learner, problems: list[Problem]) -> Sums:
        samples, tokens = self.minibatch(problems)
        return {"loss": (-np.concatenate(learner.logprobs(samples)).sum(dtype=np.float64).item(), tokens)}


class ReplySource(BatchSource):
    """The next rows are built while the learner trains on these."""

    def __init__(self, supplies: Supplies, rows: int, minibatch: Callable[[list[Problem]], Minibatch]) -> None:
        self.thread = supplies.thread
        self.prompts = supplies.prompts
        self.rows = rows
        self.minibatch = minibatch

    def batch(self, step: int) -> Batch:
        start = perf_counter()
        problems = [problem for _, problem in self.thread.run(self.prompts.take(self.rows))]
        cursor = self.prompts.cursor
        self.thread.call(lambda: self.prompts.prefetch(self.rows))
        groups = [Group(problem, problem.replies) for problem in problems]
        metrics = _figures(groups)
        for rows in self.prompts.dataset.sets:
            metrics |= named(rows.name, _figures([one for one in groups if one.problem.task.set_name == rows.name]))
        metrics["data_seconds"] = perf_counter() - start
        return Batch([self.minibatch(problems)], groups, groups, cursor, metrics)


def _figures(groups: list[Group]) -> dict[str, Any]:
    lengths = [episode.length for group in groups for episode in group.episodes]
    return {"length": fmean(lengths) if lengths else None, "groups": len(groups)}
