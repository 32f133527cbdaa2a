"""What a run writes: logs, checkpoints and the trained model."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tapetum.config.schema import Config
from tapetum.data.loader import Cursor
from tapetum.learn.learner import Learner
from tapetum.model.pretrained import Pretrained
from tapetum.run.checkpoints import save_checkpoint
from tapetum.run.export import write_adapter, write_model
from tapetum.run.folder import RunFolder, read_lines
from tapetum.run.monitors import Monitors
from tapetum.run.report import write_report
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
    ) -> None:
        self.folder = folder
        self.config = config
        self.base = base
        self.monitors = monitors
        self.identity = identity
        self.checkpoint_format = checkpoint_format

    def step(self, line: dict[str, Any], groups: Sequence[Group]) -> None:
        self.folder.write_rollouts(line["step"], groups[: self.config.log.groups])
        self.folder.append("metrics.jsonl", line)

    def has_evaluation(self, step: int) -> bool:
        return any(line["step"] == step for line in read_lines(self.folder.path / "eval.jsonl"))

    def evaluation(self, line: dict[str, Any]) -> None:
        self.folder.append("eval.jsonl", line)
        self.monitors.evaluation(line)

    def checkpoint(self, learner: Learner, step: int, cursor: Cursor) -> None:
        self.folder.flush()
        state = {"step": step, "cursor": asdict(cursor), "identity": self.identity}
        save_checkpoint(self.folder.path, state, learner.save, self.checkpoint_format, self.config.checkpoint.keep)
        log.info("Saved step %d", step)

    def finish(self, learner: Learner) -> None:
        write_model(learner.model, self.base, self.folder.path / "final", learner.value)
        if learner.model.has_lora:
            write_adapter(learner.model, self.base, self.folder.path / "adapter", learner.value)
        write_report(self.folder.path)
