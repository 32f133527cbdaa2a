"""The training loop."""

import logging
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from typing import Any

from tapetum.assembly import Assembly
from tapetum.config import Config
from tapetum.data.feed import Cursor, Feed
from tapetum.equipment import Crew
from tapetum.errors import UserError
from tapetum.learn.optimizer import learning_rate
from tapetum.metrics import StepMetrics
from tapetum.parallel.world import World
from tapetum.pipeline import Pipeline
from tapetum.rewards.scorer import Scorer
from tapetum.run.checkpoints import IN_PIECES, WHOLE, newest_checkpoint, save_checkpoint
from tapetum.run.folder import RunFolder, read_lines
from tapetum.run.monitors import Monitors, import_trackers
from tapetum.run.report import write_report
from tapetum.run.signals import Signals
from tapetum.sampling import Batch, Sampler
from tapetum.settings import require

log = logging.getLogger("tapetum")


class Trainer:
    """Whatever can be refused is refused before the weights are read. `cleanup` closes what this opens."""

    def __init__(self, config: Config, cleanup: ExitStack, world: World | None = None) -> None:
        require(config, "model.path", "data.train", "reward")
        import_trackers(config)
        self.config, self.signals, self.updating = config, Signals(), False
        scorer = cleanup.enter_context(closing(Scorer(config)))
        self.parts = parts = Assembly(config)
        self.crew = Crew(parts, world, self.signals.held, cleanup)
        problems = parts.problems("data.train")
        self.held_out = None if config.data.eval is None else parts.problems("data.eval")
        self.identity = {"data.train": problems.vet(), **parts.identity()}
        if self.held_out is not None:
            self.held_out.vet()
        scorer.wait_until_loaded()
        self.folder = cleanup.enter_context(closing(RunFolder(Path(config.output))))
        self.folder.claim()
        if (checkpoint := newest_checkpoint(self.folder.path)) is not None:
            checkpoint.require_same(self.identity)

        self.learner, self.engine = self.crew.equip([problems, *filter(None, [self.held_out])])
        self.model = self.learner.model
        self.step, self.cursor = 0, Cursor()
        if checkpoint is not None:
            self.learner.restore(checkpoint)
            self.step, self.cursor = checkpoint.state["step"], Cursor(**checkpoint.state["cursor"])
            log.info("Resuming %s after step %d", self.folder.path, self.step)
        self.saved = self.step
        self.engine.refresh(self.step)
        self.folder.rewind(self.step, config)
        order = config.seed if config.data.shuffle else None
        threads = parts.data_threads * min(4, self.crew.ranks)
        feed = cleanup.enter_context(closing(Feed(problems, order, threads, self.cursor)))
        self.sampler = Sampler(self.engine, scorer, parts.builder.tokenizer, config, threads)
        self.pipeline = cleanup.enter_context(closing(Pipeline(self.sampler, feed)))
        self.metrics, self.monitors = StepMetrics(parts, self.crew.ranks), Monitors(config, self.step, cleanup)

    def run(self) -> None:
        config = self.config
        with self.signals.caught():
            try:
                self.evaluate_if_due()
                while self.step < config.steps:
                    self.train_step()
                    if config.checkpoint.every and self.step % config.checkpoint.every == 0:
                        self.save()
                    self.evaluate_if_due()
            except (KeyboardInterrupt, UserError):
                if not self.updating:
                    self.save()
                raise
            self.save()
        self.parts.export(self.model, self.folder.path / "final", self.folder.path / "adapter", self.learner.value)
        write_report(self.folder.path)

    def train_step(self) -> dict[str, Any]:
        start, learned = perf_counter(), None
        batch = self.pipeline.batch(self.step)
        sampled, lr = perf_counter(), learning_rate(self.step + 1, self.config.steps, self.config.optim)
        try:
            with self.engine.resting(), self.signals.held():
                self.updating = True
                learned = self.learner.update(batch.trained, lr)
            self.engine.refresh(self.learner.version)
        finally:
            if learned is not None:  # the step stands even if the engine never got its weights
                line = self._record(batch, {**learned, "lr": lr}, start, sampled)
        return line

    def _record(self, batch: Batch, learned: dict[str, Any], start: float, sampled: float) -> dict[str, Any]:
        with self.signals.held():
            line = self.metrics.line(self.step + 1, batch, learned, start, sampled)
            self.folder.write_rollouts(self.step + 1, batch.trained[: self.config.log.groups])
            self.folder.append("metrics.jsonl", line)
            self.step, self.cursor, self.updating = self.step + 1, batch.cursor, False
            self.monitors.step(line)
        return line

    def evaluate_if_due(self) -> None:
        every, step = self.config.eval.every, self.step
        due = step in (0, self.config.steps) or (every and step % every == 0)
        if self.held_out is None or not due:
            return
        if all(line["step"] != step for line in read_lines(self.folder.path / "eval.jsonl")):
            line = self.sampler.evaluate(self.held_out, step)
            self.folder.append("eval.jsonl", line)
            self.monitors.evaluation(line)

    def save(self) -> None:
        if self.saved != self.step:
            with self.signals.held():
                self.saved = self.step  # a save that fails is not tried again on the way out
                self.folder.flush()
                state = {"step": self.step, "cursor": asdict(self.cursor), "identity": self.identity}
                kind = WHOLE if self.crew.layout is None else IN_PIECES
                save_checkpoint(self.folder.path, state, self.learner.save, kind, self.config.checkpoint.keep)
                log.info("Saved step %d", self.step)
