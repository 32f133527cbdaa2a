"""The training loop. It runs on the main thread, which owns the learner."""

import math
import traceback
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from time import perf_counter
from typing import Any

import torch

from tapetum.data.order import Cursor
from tapetum.errors import Diverged
from tapetum.evaluation.held_out import HeldOut
from tapetum.learn.learner import Learner
from tapetum.learn.optimizer import learning_rate
from tapetum.methods.base import Batch, BatchSource, Method
from tapetum.rollout.player import Player
from tapetum.run.signals import Signals
from tapetum.trainer.callbacks import Callbacks
from tapetum.trainer.metrics import StepMetrics
from tapetum.trainer.recorder import Recorder
from tapetum.types import Sample


class Trainer:
    """Goes on from the learner's version, and from `cursor` in the data."""

    def __init__(
        self,
        method: Method,
        learner: Learner,
        player: Player | None,
        source: BatchSource,
        held_out: list[HeldOut],
        metrics: StepMetrics,
        recorder: Recorder,
        signals: Signals,
        cursor: Cursor,
        callbacks: Callbacks,
    ) -> None:
        self.config = method.config
        self.method = method
        self.learner = learner
        self.player = player
        self.source = source
        self.held_out = held_out
        self.metrics = metrics
        self.recorder = recorder
        self.signals = signals
        self.cursor = cursor
        self.callbacks = callbacks
        self.step = self.saved = learner.version
        self._shortest: Sample | None = None  # of the last step
        self._sampled_version: int | None = None  # of the engine's weights
        self._refresh_engine()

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
                if self.player is not None:
                    self.player.sampler.thread.cancel_all()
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
        learned = None
        try:
            with self._engine_making_way():
                with self.signals.held():
                    probed = None if batch.probe is None else self.learner.gap([batch.probe])
                    learned = {**self.learner.update(batch.minibatches, lr), "lr": lr}
                if self.method.on_policy:
                    updated = perf_counter()
                    self._refresh_engine()
                    learned["sync_seconds"] = perf_counter() - updated
        finally:
            if learned is not None:  # the step stands even if the engine never got its weights
                line = self.metrics.line(self.step + 1, batch, learned, probed, start, sampled)
                self._record(batch, line)
        self.metrics.check(line, batch, probed)
        return line

    def _engine_making_way(self) -> AbstractContextManager[object]:
        return nullcontext() if self.player is None else self.player.sampler.engine.during_update()

    def _refresh_engine(self) -> None:
        if self.player is not None and self._sampled_version != self.learner.version:
            self.player.sampler.refresh(self.learner.version)
            self._sampled_version = self.learner.version

    def _record(self, batch: Batch, line: dict[str, Any]) -> None:
        if not math.isfinite(line["entropy"] or 0):
            raise Diverged(self.step)
        with self.signals.held():
            self.step += 1
            self.cursor = batch.cursor
            samples = [sample for minibatch in batch.minibatches for sample in minibatch.samples]
            self._shortest = min(samples, key=lambda sample: len(sample.prompt) + len(sample))
            self.recorder.step(line, batch.trained)

    def evaluate_if_due(self) -> None:
        config = self.config
        every = config.eval.every or (config.checkpoint.every if config.checkpoint.best else 0)
        due = self.step in (0, config.steps) or (every and self.step % every == 0) or self.callbacks.stopping
        if not self.held_out or not due or self.recorder.has_evaluation(self.step):
            return
        line: dict[str, Any] = {"step": self.step}
        records: list[dict[str, Any]] = []
        for rows in self.held_out:
            if rows.dataset.replies:
                line |= rows.losses(self.step, partial(self.method.held_out_sums, self.learner))
            elif self.player is not None:
                self._refresh_engine()
                keep = partial(self.recorder.keep_evaluated, records)
                line |= rows.rewards(self.step, self.player, keep, self.recorder.lowest_reward())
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
        assert self._shortest is not None
        gap = None
        with suppress(torch.OutOfMemoryError):
            gap = self.learner.gap([self._shortest])
        if gap is None:
            self.learner.free_memory()
            with self._engine_making_way():
                gap = self.learner.gap([self._shortest])
        if not math.isfinite(gap):
            raise Diverged(self.step)
