"""What a run writes: logs, checkpoints and the trained model."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tapetum.config.schema import Config
from tapetum.data.loader import Cursor
from tapetum.learn.learner import Learner
from tapetum.model.pretrained import Pretrained
from tapetum.run.checkpoints import save_checkpoint, set_aside_later
from tapetum.run.export import write_adapter, write_model
from tapetum.run.folder import RunFolder, read_lines, write_atomically
from tapetum.run.monitors import Monitors
from tapetum.run.report import write_report
from tapetum.run.settings import changed_settings, config_text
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
    ) -> None:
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
        if (final_step := self.folder.final_step()) is not None and final_step > self.first_step:
            log.warning("The finished model of step %d is kept as final-step-%06d.", final_step, final_step)
            self.folder.set_final_aside(final_step)
        elif final_step is not None:
            self.folder.mark_final(final_step)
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

    def evaluation(self, line: dict[str, Any]) -> None:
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
        save_checkpoint(self.folder.path, state, learner.save, self.checkpoint_format, self.config.checkpoint.keep)
        log.info("Saved step %d", step)

    def finish(self, learner: Learner) -> None:
        path = self.folder.path
        final_step = self.folder.final_step()
        lacks_adapter = learner.model.has_lora and not (path / "adapter").exists()
        if final_step is None or final_step < learner.version or (final_step == learner.version and lacks_adapter):
            write_model(learner.model, self.base, path / "final", learner.value)
            if learner.model.has_lora:
                write_adapter(learner.model, self.base, path / "adapter", learner.value)
            self.folder.mark_final(learner.version)
        write_report(path)
