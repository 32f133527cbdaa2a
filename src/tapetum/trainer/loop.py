"""The training loop."""

import math
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from time import perf_counter
from typing import Any

import torch

from tapetum.config.schema import Config
from tapetum.data.order import Cursor
from tapetum.errors import Diverged
from tapetum.learn.learner import Learner
from tapetum.learn.optimizer import learning_rate
from tapetum.rollout.engine import Engine
from tapetum.run.signals import Signals
from tapetum.trainer.callbacks import Callbacks
from tapetum.trainer.evaluation import Evaluation
from tapetum.trainer.guard import Guard
from tapetum.trainer.metrics import StepMetrics
from tapetum.trainer.recorder import Recorder
from tapetum.trainer.source import Batch, BatchSource
from tapetum.types import Group


class Trainer:
    """Goes on from the learner's version, and from `cursor` in the data."""

    def __init__(
        self,
        config: Config,
        learner: Learner,
        engine: Engine | None,
        source: BatchSource,
        evaluations: list[Evaluation],
        metrics: StepMetrics,
        recorder: Recorder,
        signals: Signals,
        cursor: Cursor,
        callbacks: Callbacks,
    ) -> None:
        self.config = config
        self.learner = learner
        self.engine = engine
        self.source = source
        self.evaluations = evaluations
        self.metrics = metrics
        self.recorder = recorder
        self.signals = signals
        self.cursor = cursor
        self.callbacks = callbacks
        self.step = learner.version
        self.saved = self.step
        self._guard = Guard(config)
        self._probe: Group | None = None  # the last step's shortest episode

    def run(self) -> None:
        config = self.config
        with self.signals.caught():
            try:
                self.evaluate_if_due()
                while self.step < config.steps and not self.callbacks.stopping:
                    self.callbacks("step", self.train_step())
                    if config.checkpoint.every and self.step % config.checkpoint.every == 0:
                        self.save()
                    self.evaluate_if_due()
            except BaseException as error:
                if not isinstance(error, Diverged) and self.learner.whole and self.learner.version == self.step:
                    traceback.clear_frames(error.__traceback__)  # they may hold the memory that ran out
                    self.save()
                raise
            self.save()
        self.recorder.finish(self.learner)

    def train_step(self) -> dict[str, Any]:
        start = perf_counter()
        batch = self.source.batch(self.step)
        sampled = perf_counter()
        lr = learning_rate(self.step + 1, self.config.steps, self.config.optim)
        rollouts = cache(partial(self.recorder.rollouts, batch.trained))

        def on_idle() -> None:
            if not self.config.teacher.path:  # whose log-probabilities may be yet to come
                rollouts()
            batch.on_idle()

        learned = None
        try:
            with nullcontext() if self.engine is None else self.engine.resting(), self.signals.held():
                probed = None if batch.probe is None else self.learner.gap([batch.probe])
                learned = self.learner.update(batch.trained, lr, on_idle)
                if learned["logprob_gap"] is None:
                    learned["logprob_gap"] = probed
            if self.engine is not None and self.config.method == "grpo":
                self.engine.refresh(self.learner.version)
        finally:
            if learned is not None:  # the step stands even if the engine never got its weights
                line = self._record(batch, {**learned, "lr": lr}, rollouts, start, sampled)
        compared = [batch.probe] if batch.probe is not None and line["logprob_gap"] == probed else batch.trained
        self._guard.check(line, sum(episode.length for group in compared for episode in group.episodes))
        return line

    def _record(
        self, batch: Batch, learned: dict[str, Any], rollouts: Callable[[], bytes], start: float, sampled: float
    ) -> dict[str, Any]:
        if not math.isfinite(learned["entropy"] or 0):
            raise Diverged(self.step)
        with self.signals.held():
            self.step += 1
            self.cursor = batch.cursor
            group = min(batch.trained, key=lambda group: len(group.problem.prompt))
            self._probe = replace(group, episodes=[min(group.episodes, key=len)])
            line = self.metrics.line(self.step, batch, learned, start, sampled)
            self.recorder.step(line, rollouts)
        return line

    def evaluate_if_due(self) -> None:
        config = self.config
        every = config.eval.every or (config.checkpoint.every if config.checkpoint.best else 0)
        due = self.step in (0, config.steps) or (every and self.step % every == 0) or self.callbacks.stopping
        if not self.evaluations or not due or self.recorder.has_evaluation(self.step):
            return
        if self.engine is not None and config.method == "sft" and self.step:  # only now does it need the weights
            self.engine.refresh(self.step)
        line: dict[str, Any] = {"step": self.step}
        records: list[dict[str, Any]] = []
        for evaluation in self.evaluations:
            line |= evaluation.evaluate(
                self.step,
                lambda group: records.append(self.recorder.evaluation_record(group)),
                self.recorder.lowest_reward(),
            )
        self.recorder.evaluation(line, records)
        if self.step and self.recorder.is_best(self.step):
            self.save()
            self.recorder.remove_old()
        self.callbacks("eval", line)

    def save(self) -> None:
        if self.saved != self.step:
            with self.signals.held():
                self.saved = self.step  # a save that fails is not tried again on the way out
                try:
                    self._require_finite()
                except torch.OutOfMemoryError:  # unchecked weights are kept, but push out no others
                    self.recorder.checkpoint(self.learner, self.step, self.cursor)
                    raise
                self.recorder.checkpoint(self.learner, self.step, self.cursor)
                self.recorder.remove_old()

    def _require_finite(self) -> None:
        """Nothing has run on the newest weights yet, and a checkpoint of broken ones would push out a good one."""
        if self._probe is None:
            return
        gap = None
        with suppress(torch.OutOfMemoryError):
            gap = self.learner.gap([self._probe])
        if gap is None:
            self.learner.free_memory()
            with nullcontext() if self.engine is None else self.engine.resting():
                gap = self.learner.gap([self._probe])
        if not math.isfinite(gap):
            raise Diverged(self.step)
