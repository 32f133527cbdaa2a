"""What a run writes: logs, checkpoints and the trained model."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from time import perf_counter
from typing import Any

from tapetum.config.schema import Config
from tapetum.data.order import Cursor
from tapetum.errors import UserError
from tapetum.learn.learner import Learner
from tapetum.model.files.pretrained import Pretrained
from tapetum.reporting.write import write_report
from tapetum.run.export import write_adapter, write_model
from tapetum.run.folder import RunFolder, final_step, read_lines, write_atomically
from tapetum.run.kept import best_steps, remove_old, save_checkpoint, set_aside_later
from tapetum.run.monitors import Monitors
from tapetum.run.records import evaluation_record
from tapetum.run.settings import changed_settings, config_text
from tapetum.run.signals import warn_of_torchruns_patience
from tapetum.types import Group

log = logging.getLogger("tapetum")


class Recorder:
    """`identity` is what a checkpoint depends on, and `checkpoint_format` how its tensors are laid out."""

    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        base: Pretrained,
        monitors: Monitors,
        identity: dict[str, Any],
        checkpoint_format: int,
        first_step: int,
        held_out: str,
    ) -> None:
        self.held_out = held_out
        self.folder = folder
        self.config = config
        self.base = base
        self.monitors = monitors
        self.identity = identity
        self.checkpoint_format = checkpoint_format
        self.first_step = first_step
        self._begun = False

    def begin(self) -> None:
        """Called before the first record, so that a start that trains nothing changes none."""
        if self._begun:
            return
        self._begun = True
        path = self.folder.path
        if (finished_at := final_step(path)) is not None and finished_at > self.first_step:
            log.warning("The finished model of step %d is kept as final-step-%06d.", finished_at, finished_at)
            self.folder.set_final_aside(finished_at)
        elif finished_at is not None:
            self.folder.mark_final(finished_at)
        set_aside_later(path, self.first_step)
        self.folder.rewind(self.first_step)
        if self.first_step and (changes := changed_settings(path, self.config)):
            self.folder.append("changes.jsonl", {"step": self.first_step, "changes": changes})
        write_atomically(path / "config.yaml", config_text(self.config, read_lines(path / "changes.jsonl")).encode())

    def step(self, line: dict[str, Any], groups: Sequence[Group]) -> None:
        self.begin()
        self.folder.append("metrics.jsonl", line)
        self.folder.write_rollouts(line["step"], groups[: self.config.log.groups])
        self.monitors.step(line)

    def has_evaluation(self, step: int) -> bool:
        return any(line["step"] == step for line in read_lines(self.folder.path / "eval.jsonl"))

    def lowest_reward(self) -> float:
        """The lowest that the earlier evaluations on these rows have seen, or 0."""
        lines = [line for line in read_lines(self.folder.path / "eval.jsonl") if line.get("held_out") == self.held_out]
        return min((line.get("lowest_reward", 0.0) for line in lines), default=0.0)

    def keep_evaluated(self, records: list[dict[str, Any]], group: Group) -> None:
        records.append(evaluation_record(group, self.folder.write_image))

    def is_best(self, step: int) -> bool:
        metric = self.config.checkpoint.best
        return metric is not None and best_steps(self.folder.path, metric, also=step)[-1] == step

    def evaluation(self, line: dict[str, Any], records: Sequence[dict[str, Any]]) -> None:
        line = {**line, "held_out": self.held_out}
        if (metric := self.config.checkpoint.best) and metric not in line and line["step"] == 0:
            raise UserError(f"checkpoint.best: an evaluation has no {metric}. It has {', '.join(list(line)[1:])}.")
        if metric and metric not in line:
            log.warning("checkpoint.best: this evaluation has no %s", metric)
        self.folder.write_evaluation(line["step"], records)
        if not self._begun:  # a crash may have cut the last line short
            lines = sorted([*read_lines(self.folder.path / "eval.jsonl"), line], key=lambda line: line["step"])
            write_atomically(
                self.folder.path / "eval.jsonl", b"".join(json.dumps(one).encode() + b"\n" for one in lines)
            )
        else:
            self.folder.append("eval.jsonl", line)
        self.monitors.evaluation(line)

    def checkpoint(self, learner: Learner, step: int, cursor: Cursor) -> None:
        self.begin()
        self.folder.flush()
        state = {"step": step, "cursor": asdict(cursor), "identity": self.identity}
        start = perf_counter()
        save_checkpoint(self.folder.path, state, learner.save, self.checkpoint_format)
        warn_of_torchruns_patience(perf_counter() - start)
        log.info("Saved step %d", step)

    def remove_old(self) -> None:
        remove_old(self.folder.path, self.config.checkpoint.keep, self.config.checkpoint.best)

    def finish(self, learner: Learner) -> None:
        path = self.folder.path
        finished_at = final_step(path)
        lacks_adapter = learner.model.has_lora and not (path / "adapter").exists()
        if finished_at is None or finished_at < learner.version or (finished_at == learner.version and lacks_adapter):
            write_model(learner.model, self.base, path / "final", learner.value)
            if learner.model.has_lora:
                write_adapter(learner.model, self.base, path / "adapter", learner.value)
            self.folder.mark_final(learner.version)
        write_report(path)
