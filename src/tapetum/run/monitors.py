"""Where a step's metrics are shown as it ends: the terminal, and TensorBoard or W&B if asked."""

import importlib
import logging
from collections import deque
from contextlib import ExitStack
from datetime import timedelta
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from tapetum.config.schema import Config
from tapetum.errors import UserError
from tapetum.run.settings import public_settings

log = logging.getLogger("tapetum")
_TRACKERS = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}
_HEADLINES = ("reward", "loss", "accuracy")


def import_trackers(config: Config) -> dict[str, Any]:
    modules: dict[str, Any] = {}
    for extra, module in _TRACKERS.items():
        try:
            modules |= {extra: importlib.import_module(module)} if getattr(config.log, extra) else {}
        except ImportError as error:
            raise UserError(f"log.{extra} needs the package {extra}: pip install {extra}") from error
    return modules


def _interval(line: dict[str, Any], key: str) -> str:
    low, high = line.get(f"{key}_low"), line.get(f"{key}_high")
    return "" if low is None else f" (95%: {low:.3f} to {high:.3f})"


class Monitors:
    def __init__(self, config: Config, step: int, run_id: str, cleanup: ExitStack) -> None:
        self.steps = config.steps
        self._recent = deque[dict[str, Any]](maxlen=10)
        self._bar = self._board = self._wandb = None
        if (console := Console(stderr=True)).is_terminal:
            columns = MofNCompleteColumn(), BarColumn(20), TextColumn("{task.description}", markup=False)
            self._bar = cleanup.enter_context(Progress(*columns, console=console, refresh_per_second=2))
            self._task = self._bar.add_task("starting", total=config.steps, completed=step)
        modules = import_trackers(config)
        if "tensorboard" in modules:
            writer = modules["tensorboard"].SummaryWriter(f"{config.output}/tensorboard", purge_step=step + 1)
            self._board = cleanup.enter_context(writer)
        if "wandb" in modules:
            run = modules["wandb"].init(
                project=config.log.wandb, dir=config.output, id=run_id, resume="allow", config=public_settings(config)
            )
            self._wandb = cleanup.enter_context(run)
            run.define_metric("*", step_metric="step")

    def step(self, line: dict[str, Any]) -> None:
        self._track("train", line)
        self._recent.append(line)
        seconds = fmean(recent["step_seconds"] for recent in self._recent)
        left = timedelta(seconds=round(seconds * (self.steps - line["step"])))
        speed = f"{line['step_seconds']:.1f} s/step, {line['tokens_per_second']:,.0f} tokens/s"
        shown: list[str] = [key for key in ("reward", "teacher_kl") if key in line] or ["loss", "accuracy"]
        figures = ", ".join(f"{key} {line[key]:.3f}" for key in shown if line.get(key) is not None)
        figures += f", {line['failed']} failed" if line.get("failed") else ""
        text = f"{figures} | {speed} | {left} left"
        if self._bar is None:
            log.info("step %d/%d | %s", line["step"], self.steps, text)
        else:
            self._bar.update(self._task, completed=line["step"], description=text)

    def evaluation(self, line: dict[str, Any]) -> None:
        self._track("eval", line)
        shown = [key for key in line if key.rpartition("/")[2] in _HEADLINES or key.startswith("pass@")]
        scores = ", ".join(f"{key} {line[key]:.3f}{_interval(line, key)}" for key in shown)
        failed = f", {line['failed']} failed" if line.get("failed") else ""
        log.info("evaluation at step %d | %s on %d rows%s", line["step"], scores, line["rows"], failed)

    def _track(self, section: str, line: dict[str, Any]) -> None:
        values = {f"{section}/{key}": x for key, x in line.items() if key != "step" and isinstance(x, int | float)}
        if self._board is not None:
            for key, value in values.items():
                self._board.add_scalar(key, value, line["step"])
        if self._wandb is not None:
            self._wandb.log({**values, "step": line["step"]})
