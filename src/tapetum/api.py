"""The Python API. Heavy imports wait until a function needs them, so that commands and reward processes start fast."""

import logging
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tapetum.errors import UserError, printable

if TYPE_CHECKING:
    from tapetum.config import Config


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, and the lines of its `metrics.jsonl` and `eval.jsonl`."""

    path: Path
    metrics: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr)  # looked up now, since the progress bar stands in for it


def show_log() -> None:
    log = logging.getLogger("tapetum")
    if not log.hasHandlers():
        log.addHandler(_ToStderr())
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)


def _configure(path: str | Path | None, keys: dict[str, Any], shorthands: dict[str, Any]) -> "Config":
    from tapetum.settings import load_config

    show_log()
    for key, value in shorthands.items():
        whole_section = isinstance(value, Mapping) and type(value).__name__ != "DatasetDict"
        if value is not None:
            keys[key.partition(".")[0] if whole_section else key] = value
    return load_config(path, keys)


def train(
    model: Any = None, data: Any = None, reward: Any = None, *, config: str | Path | None = None, **keys: Any
) -> Run:
    """Train, or resume the run in `output`.

    `model` is a folder or hub name. `data` is a path, a hub name, a `Dataset` or a list of rows. Either can also be
    a dict of its config section. `reward` is a function, a built-in name, `file.py:function`, or a dict of those to
    weights. `config` names a YAML file, and other keywords override it: `steps=50, rollout={"group": 16}`.
    """
    settings = _configure(config, keys, {"model.path": model, "data.train": data, "reward": reward})
    from tapetum.parallel.launch import launch
    from tapetum.run.folder import read_lines

    launch(settings)
    path = Path(settings.output)
    return Run(path, read_lines(path / "metrics.jsonl"), read_lines(path / "eval.jsonl"))


def evaluate(
    model: Any = None, data: Any = None, reward: Any = None, *, config: str | Path | None = None, **keys: Any
) -> dict[str, Any]:
    """Score a model on `data`, or on the config's `data.eval`. The arguments are those of `train`."""
    settings = _configure(config, keys, {"model.path": model, "data.eval": data, "reward": reward})
    from tapetum.assembly import Assembly, explained_memory_errors
    from tapetum.equipment import evaluating_engine
    from tapetum.rewards.scorer import Scorer
    from tapetum.sampling import Sampler

    with closing(Scorer(settings)) as scorer, ExitStack() as cleanup, explained_memory_errors():
        parts = Assembly(settings)
        problems = parts.problems("data.eval")
        problems.vet()
        scorer.wait_until_loaded()
        engine = evaluating_engine(parts, problems, cleanup)
        line = Sampler(engine, scorer, parts.builder.tokenizer, settings, parts.data_threads).evaluate(problems, 0)
    del line["step"]
    return line


def export(run: str | Path, folder: str | Path) -> Path:
    """Write a run's newest checkpoint as a Hugging Face folder, with LoRA merged."""
    from tapetum.run.folder import open_run

    run, folder = open_run(run), Path(folder).absolute()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder, and an export replaces what is there")
    from tapetum.assembly import Assembly
    from tapetum.model.load import frozen_values
    from tapetum.run.checkpoints import newest_checkpoint

    if (checkpoint := newest_checkpoint(run)) is None:
        raise UserError(f"{run} has no checkpoint yet")
    parts = Assembly(_configure(run / "config.yaml", {"device": "cpu", "rollout.device": None}, {}))
    checkpoint.require_same(parts.identity())
    model = parts.skeleton()
    saved, bases = checkpoint.weights_of(model), frozen_values(model, parts.source)
    parts.export(model, folder, value=lambda weight: saved(weight) if weight.requires_grad else bases(weight))
    return folder


def report(run: str | Path) -> Path:
    """Write `report.html` in a run folder, finished or not."""
    from tapetum.run.folder import open_run
    from tapetum.run.report import write_report

    return write_report(open_run(run))
